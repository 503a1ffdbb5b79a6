"""A Python job with 1 GiB of random float64, in eight arrays."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from measure import RUN, clear, durably, medians, row, seconds, status, warm

SETUP = """\
import os, sys, time, numpy
fields = [numpy.random.default_rng(seed).random({count}) for seed in range(8)]
"""
STEPS, SAVES = 160, 4
WORK = """
ends = [each[-1] for each in fields]
print(flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
started = time.perf_counter()
for step in range(1, {steps} + 1):
    for each in fields:
        each[-int(len(each) * {share}):] += 1
        if {share} < 1: each.max()
    if step % {period} == 0:
        {save}
print(time.perf_counter() - started, flush=True)
assert all(abs(each[-1] - end - {steps}) < 1e-6 for each, end in zip(fields, ends))
os._exit(int(os.environ.get("STATUS", 0)))
"""
NUMPY_SAVE = durably("[numpy.save(file, each) for each in fields]")
WAITING = """
total = sum(each.sum() for each in fields)
print(flush=True)
while not os.path.exists("go on"):
    time.sleep(0.001)
print(flush=True)
assert total == sum(each.sum() for each in fields)
"""
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def _start(source, *wrapper, count=2**24, **environment):
    Path("script.py").write_text(SETUP.format(count=count) + source)
    command = [*wrapper, sys.executable, "script.py"]
    job = subprocess.Popen(command, env=os.environ | environment, text=True, **PIPES)
    assert os.read(job.stdout.fileno(), 1), job.stderr.read()
    return job


def _finish(job, expected=0, said=""):
    errors = job.communicate()[1]
    assert job.returncode == expected and said in errors and "starting over" not in errors, errors


def _written(job):
    return int(Path(f"/proc/{job.pid}/io").read_text().split("wchar:")[1].split()[0])


def _work(share, save="pass"):
    return WORK.format(steps=STEPS, share=share, period=STEPS // SAVES, save=save)


def _plain(source, *prefix):
    clear("peer")
    Path("go").touch()
    return float(_start(source, *prefix).communicate()[0])


def _wrapped(share, *prefix, **limits):
    """The loop's seconds, its checkpoints, and the bytes of each. Then it resumes, as proof."""
    clear("job.ckpt", "go")
    wrapper = *prefix, *RUN, "--every", "2s", "--"
    source = _work(share)
    job = _start(source, *wrapper, STATUS="3", **limits)
    while not status()["checkpoints"]:  # the first one has nothing to build on
        time.sleep(0.1)
    before = _written(job)
    Path("go").touch()
    taken = float(job.stdout.readline())
    written, count = _written(job) - before, status()["checkpoints"] - 1
    _finish(job, 3)
    _finish(_start(source, *wrapper), said="resuming")
    return taken, count, written / count


def _lost(name, share, *prefix, **limits):
    def against_plain():
        plain = _plain(_work(share), *prefix)
        peer = _plain(_work(share, NUMPY_SAVE), *prefix)
        taken, count, written = _wrapped(share, *prefix, **limits)
        return (peer - plain) / SAVES, (taken - plain) / count, written

    [(peer, own, written)] = medians(3, against_plain)
    ratio = f"{own / peer:.2f} times `numpy.save` with fsync ({own:.2f} s, {peer:.2f} s)"
    row(f"time lost per checkpoint, {name}", f"{ratio}; {written / 2**30:.1%} of the bytes")


def all_changed():
    _lost("all changed", 1)


def little_changed():
    _lost("5 % changed", 0.05)


def one_cpu():
    _lost("all changed, on one CPU", 1, "taskset", "-c", "0")


def no_room():
    _lost("all changed, no room for a copy", 1, SLURM_MEM_PER_NODE="1280")


def _timed_dump(statement):
    clear("peer")
    warm(4)
    source = f"import dill\nprint(flush=True)\nstarted = time.perf_counter()\n{durably(statement)}"
    return float(_start(f"{source}\nprint(time.perf_counter() - started)").communicate()[0])


def _evict(count=2**24):
    clear("job.ckpt", "go on")
    warm(4)
    job = _start(WAITING, *RUN, "--", count=count)
    started = time.perf_counter()
    job.send_signal(signal.SIGTERM)
    _finish(job, 85)
    return time.perf_counter() - started


def _resume(count=2**24):
    """From the launch to the script's next line."""
    Path("go on").touch()
    warm(2)
    started = time.perf_counter()
    job = _start(WAITING, *RUN, "--", count=count)
    taken = time.perf_counter() - started
    _finish(job, said="resuming")
    return taken


def eviction():
    dill, plain, (own, _) = medians(
        7,
        partial(_timed_dump, "dill.dump(fields, file)"),
        partial(_timed_dump, "file.writelines(fields)"),
        lambda: (_evict(), _resume()),
    )
    ratios = f"{own / dill:.2f} times dill's dump, {own / plain:.2f} times a plain durable write"
    row("SIGTERM to exit", f"{ratios} ({own:.2f} s, {dill:.2f} s, {plain:.2f} s)")


def resume():
    load = "import numpy\nfile = open('peer', 'rb')\nfields = [numpy.load(file) for _ in range(8)]"

    def ours(count):
        _evict(count)
        return _resume(count)

    def theirs(count):
        clear("peer")
        _finish(_start(f"{NUMPY_SAVE}\nprint()", count=count))
        warm(2)
        return seconds([sys.executable, "-c", f"{load}\nimport os; os._exit(0)"])

    own, peer, own_empty, peer_empty = medians(
        9, *(partial(each, count) for count in (2**24, 8) for each in (ours, theirs))
    )
    net, peer_net = own - own_empty, peer - peer_empty
    row(
        "resume, the arrays alone",
        f"{net / peer_net:.2f} times `numpy.load` ({net:.2f} s, {peer_net:.2f} s)",
    )
    row(
        "resume, from the launch",
        f"{own / peer:.2f} times a Python that loads them ({own:.2f} s, {peer:.2f} s)",
    )


MEASURES = all_changed, little_changed, one_cpu, no_room, eviction, resume
