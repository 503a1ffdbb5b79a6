"""The wrapper itself, and programs that save their own state."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
from matlab_helpers import octave_command
from measure import CKPTWRAP, RUN, TOP, clear, medians, row, seconds, status

PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(-1)[2])"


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
    command = [*RUN, "--state", "state", "--", "sh", "-c", program]

    def copy():
        clear("copy")
        return seconds("cp --reflink=never content copy && sync copy", shell=True)

    def save():
        clear("state")
        taken = seconds(command, status=85)
        os.unlink("state")
        seconds(command)  # proves the checkpoint, by resuming from it
        return taken

    plain, wrapped = medians(9, copy, save)
    figure = f"{wrapped:.2f} s, {wrapped / plain:.2f} times `cp` with `sync`"
    row("a whole run that commits a program's own 1 GiB file", figure)


def trajectory():
    Path("part").write_bytes(os.urandom(10**8))
    program = (
        "if [ -f state ]; then head -c 1000000 /dev/urandom >> big;"
        "else cat $(yes part | head -100) > big; fi; echo 1 > state; exit 85"
    )
    options = ["--state", "state", "--output", "big"]
    command = [sys.executable, "-c", PEAK, *RUN, *options, "--", "sh", "-c", program]
    peaks, sizes = [], []
    for _ in range(2):
        peaks.append(int(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
        sizes.append(os.path.getsize("job.ckpt"))
    row("peak memory, saving and resuming a 10 GB file", f"{max(peaks) / 1024:.0f} MiB")
    row(
        "bytes written, resuming and saving it 1 MB longer", f"{(sizes[1] - sizes[0]) / 1e6:.1f} MB"
    )


def _sander(steps):
    """The command of examples/amber, for that many times its steps."""
    home = subprocess.check_output([TOP / "bin/setup", "amber"], text=True).strip()
    os.environ.update(AMBERHOME=home, PATH=f"{home}/bin:{os.environ['PATH']}")
    shutil.copytree(TOP / "examples/amber", ".", dirs_exist_ok=True)
    seconds(["tleap", "-f", "peptide.leap"])
    plain = re.search(r"run -- (.*)", Path("job.sub").read_text())[1].split()
    mdin = Path(plain[plain.index("-i") + 1])
    mdin.write_text(
        re.sub(r"(nstlim *= *)(\d+)", lambda x: x[1] + str(int(x[2]) * steps), mdin.read_text())
    )
    return plain


def sander():
    """Both run at once, a CPU each, so that the machine's drift cancels. They swap each time."""
    os.mkdir("plain")
    os.chdir("plain")
    plain = _sander(9)
    os.chdir("..")
    shutil.copytree("plain", "wrapped")
    commands = {"plain": plain, "wrapped": [*RUN, "--every", "1m", "--", *plain]}
    ratios = []
    for turn in range(2):
        started, ends = time.perf_counter(), {}
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        jobs = {
            subprocess.Popen(
                ["taskset", "-c", str((turn + cpu) % 2), *command], cwd=name, **quiet
            ): name
            for cpu, (name, command) in enumerate(commands.items())
        }
        while len(ends) < len(jobs):
            time.sleep(0.02)
            for job, name in jobs.items():
                if job.poll() is not None:
                    assert job.returncode == 0
                    ends.setdefault(name, time.perf_counter() - started)
        assert status("wrapped/job.ckpt")["checkpoints"] >= 1
        ratios.append(ends["wrapped"] / ends["plain"])
    figure = f"{sum(ratios) / 2:.3f} times plain sander ({min(ratios):.3f} to {max(ratios):.3f})"
    row(f"sander for {ends['plain']:.0f} s, with a checkpoint each minute", figure)


def idle():
    """Over a minute, from half a minute after the start."""
    Path("script.py").write_text("import time\nwhile True:\n    time.sleep(1)\n")
    octave, environment = octave_command()
    Path("script.m").write_text("for k = ckpt_range(1:1e6), pause(0.1); ckpt_point(k); end")
    programs = {
        "sander": ["--", *_sander(20)],
        "Python": ["--", sys.executable, "script.py"],
        "Octave": ["--", *octave],
        "`--state`": ["--state", "state", "--", "sleep", "1000"],
    }
    supervisors = {}
    for name, words in programs.items():
        shutil.copytree(".", f"jobs/{name}", ignore=shutil.ignore_patterns("jobs"))
        command = [*RUN, "--every", "1h", *words]
        quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        supervisors[name] = psutil.Popen(
            command, cwd=f"jobs/{name}", env=environment | os.environ, **quiet
        )

    def busy(process):
        return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9

    time.sleep(30)
    before = {name: busy(each) for name, each in supervisors.items()}
    time.sleep(60)
    for name, each in supervisors.items():
        share, memory = (busy(each) - before[name]) / 60, each.memory_info().rss / 2**20
        assert each.poll() is None
        row(f"the idle supervisor, {name}", f"{share:.3%} of a core, {memory:.0f} MiB")
    for each in supervisors.values():
        each.kill()


MEASURES = start, state, trajectory, sander, idle
