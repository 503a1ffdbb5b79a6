"""The Python agent beside plain Python and dill."""

import os
import subprocess
import sys
from pathlib import Path

from measure import CKPTWRAP, durably, medians, row

LOOPS = {
    "a tight pure-Python loop": (
        "def work():\n    total = 0\n    for n in range(20_000_000):\n        total += n & 3\n"
    ),
    "a NumPy stencil": (
        "import numpy\ndef work():\n    u = numpy.ones((300, 300))\n    for n in range(4000):\n"
        "        u[1:-1] += 0.1 * (u[2:] + u[:-2] - 2 * u[1:-1])\n"
    ),
    "a loop of `deepcopy`": (
        "import copy\ndef work():\n    data = [[n, {'a': n}] for n in range(100)]\n"
        "    for n in range(4000):\n        copy.deepcopy(data)\n"
    ),
}
OBJECTS = {
    "a million small dicts": "data = [{'n': n, 'x': n / 2} for n in range(10**6)]",
    "a million instances of the script's class": (
        "class Atom:\n    def __init__(self, n):\n        self.n, self.x = n, n / 2\n"
        "data = [Atom(n) for n in range(10**6)]"
    ),
}
SAVE = "ckptwrap.save_now()"


def figure(setup, timed, wrapped, report="time.perf_counter() - started"):
    """The script's own measurement. A wrapped run then proves its checkpoint by resuming."""
    Path("script.py").write_text(
        f"import ckptwrap, os, resource, time\n{setup}\nstarted = time.perf_counter()\n{timed}\n"
        f"print({report}, flush=True)\nos._exit(int(os.environ['STATUS']))\n"
    )
    command = [CKPTWRAP, "run", "--checkpoint", "p.ckpt", "--"] * wrapped
    outputs = []
    for status in (3, 0) if wrapped else (0,):
        environment = os.environ | {"STATUS": str(status)}
        done = subprocess.run(
            [*command, sys.executable, "script.py"], env=environment, capture_output=True, text=True
        )
        assert done.returncode == status and "starting over" not in done.stderr, done.stderr
        assert status or not wrapped or "resuming" in done.stderr, done.stderr
        outputs.append(float(done.stdout))
    return outputs[0]


def between():
    for name, source in LOOPS.items():
        plain, wrapped = medians(
            11,
            lambda source=source: figure(source, "work()", wrapped=False),
            lambda source=source: figure(f"{source}{SAVE}", "work()", wrapped=True),
        )
        row(f"between checkpoints, {name}", f"{wrapped / plain:.3f} times its plain time")
    setup = "import random\nvalues = [random.random() for _ in range(100)]"
    size = figure(setup, f"{SAVE}\ntime.sleep(0.5)", True, "os.path.getsize('p.ckpt')")
    row("the checkpoint of a small script", f"{size / 1000:.0f} kB")


def objects():
    for name, source in OBJECTS.items():
        peer, own = medians(
            3,
            lambda s=source: figure(f"import dill\n{s}", durably("dill.dump(data, file)"), False),
            lambda s=source: figure(s, SAVE, wrapped=True),
        )
        row(f"saving {name}", f"{own:.2f} s, {peer / own:.1f} times as fast as dill")


def memory():
    setup, peak = (
        "import numpy\ndata = numpy.arange(2.0**27)",
        "resource.getrusage(0).ru_maxrss / 1024",
    )
    extra = figure(setup, SAVE, True, peak) - figure(setup, "pass", False, peak)
    row("the script's extra memory, saving 1 GiB of arrays", f"{extra:.0f} MiB")


MEASURES = between, objects, memory
