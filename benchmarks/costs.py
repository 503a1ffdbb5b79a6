"""Measures what ckptwrap costs, beside the same work without it. Prints a Markdown table.

    .venv/bin/python benchmarks/costs.py [start] [state] [trajectory] [sander]

It needs about 25 GB in the temporary folder, and an otherwise idle machine.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TOP = Path(__file__).parent.parent
CKPTWRAP = str(Path(sys.executable).with_name("ckptwrap"))
PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1)[2])"


def seconds(command, status=0, **settings):
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **settings)
    assert result.returncode == status, result.stderr
    return time.perf_counter() - started


def medians(rounds, *timers):
    """The timers take turns, after one round to warm up."""
    times = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def row(what, figure):
    print(f"| {what} | {figure} |", flush=True)


def start():
    seconds([CKPTWRAP, "bundle", "-o", "bundle"])

    def bundled(cold):
        if cold:
            shutil.rmtree("unpacked", ignore_errors=True)
            os.mkdir("unpacked")
        return seconds(["./bundle", "run", "--", "true"], env={"TMPDIR": f"{os.getcwd()}/unpacked"})

    bare, wrapped, first, later = medians(
        20,
        lambda: seconds([sys.executable, "-c", "pass"]),
        lambda: seconds([CKPTWRAP, "run", "--", "true"]),
        lambda: bundled(cold=True),
        lambda: bundled(cold=False),
    )
    row(
        "wrapping a job that does nothing",
        f"{wrapped:.2f} s, {wrapped / bare:.1f} Python start-ups",
    )
    row("the same with the bundle", f"{first:.2f} s the first time, then {later:.2f} s")
    unpacked = sum(path.stat().st_size for path in Path("unpacked").rglob("*"))
    row("the bundle", f"{os.path.getsize('bundle') / 1e6:.0f} MB, {unpacked / 1e6:.0f} MB unpacked")


def state():
    with open("content", "wb") as file:
        for _ in range(1024):
            file.write(os.urandom(1 << 20))
    program = "[ -f state ] || { ln content new; mv new state; exit 85; }; cmp content state"
    command = [
        CKPTWRAP,
        "run",
        "--checkpoint",
        "c.ckpt",
        "--state",
        "state",
        "--",
        "sh",
        "-c",
        program,
    ]

    def copy():
        Path("copy").unlink(missing_ok=True)
        os.sync()
        return seconds("cp --reflink=never content copy && sync copy", shell=True)

    def save():
        Path("state").unlink(missing_ok=True)
        os.sync()
        taken = seconds(command, status=85)
        os.unlink("state")
        seconds(command)  # proves the checkpoint, by resuming from it
        return taken

    plain, wrapped = medians(5, copy, save)
    figure = f"{wrapped:.2f} s, {wrapped / plain:.2f} times `cp` with `sync`"
    row("a whole run that commits a program's own 1 GiB file", figure)


def trajectory():
    program = (
        "if [ -f state ]; then head -c 1000000 /dev/urandom >> big; else truncate -s 10GB big; fi;"
        "echo 1 > state; exit 85"
    )
    options = ["--checkpoint", "t.ckpt", "--state", "state", "--output", "big"]
    command = [sys.executable, "-c", PEAK, CKPTWRAP, "run", *options, "--", "sh", "-c", program]
    peaks, sizes = [], []
    for _ in range(2):
        peaks.append(int(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
        sizes.append(os.path.getsize("t.ckpt"))
    row("peak memory, saving and resuming a 10 GB file", f"{max(peaks) / 1024:.0f} MiB")
    row(
        "bytes written, resuming and saving it 1 MB longer", f"{(sizes[1] - sizes[0]) / 1e6:.1f} MB"
    )


def sander():
    home = subprocess.check_output([TOP / "bin/setup", "amber"], text=True).strip()
    os.environ.update(AMBERHOME=home, PATH=f"{home}/bin:{os.environ['PATH']}")
    shutil.copytree(TOP / "examples/amber", ".", dirs_exist_ok=True)
    seconds(["tleap", "-f", "peptide.leap"])
    plain = re.search(r"run -- (.*)", Path("job.sub").read_text())[1].split()
    wrapped = [CKPTWRAP, "run", "--every", "5s", "--", *plain]
    pairs = [(seconds(plain), seconds(wrapped)) for _ in range(11)]
    low, middle, high = statistics.quantiles(protected / alone for alone, protected in pairs)
    figure = f"{middle:.2f} times plain sander (quartiles {low:.2f} and {high:.2f})"
    row("examples/amber, with a checkpoint every 5 s", figure)
    alone = min(map(min, pairs))

    supervisor = psutil.Popen([CKPTWRAP, "run", "--", *plain], stderr=subprocess.DEVNULL)
    time.sleep(alone * 0.3)
    before = sum(supervisor.cpu_times()[:2])
    time.sleep(alone * 0.5)
    share = (sum(supervisor.cpu_times()[:2]) - before) / (alone * 0.5)
    memory = supervisor.memory_info().rss / 2**20
    assert supervisor.wait() == 0
    row("the supervisor, following that run", f"{share:.1%} of a core, {memory:.0f} MiB")


def main(*measures):
    print("| what | figure |\n| --- | --- |")
    for measure in measures:
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                measure()


if __name__ == "__main__":
    main(start, state, trajectory, sander)
