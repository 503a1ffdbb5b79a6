"""Every feature at two sizes. Ten times the work should cost no more than ten times as much."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from matlab_helpers import octave_command
from measure import CKPTWRAP, RUN, TOP, clear, row, seconds, slot_environment, status

MAKE_FILES = """
import os
for n in range({count}):
    os.makedirs(f"out/{{n // 1000}}", exist_ok=True)
    with open(f"out/{{n // 1000}}/{{n}}.txt", "w") as file:
        file.write(f"result {{n}}\\n" * 20)
"""
LEAVE = "import ckptwrap, os\nckptwrap.save_now()\nos._exit(0 if os.path.exists('../end') else 3)\n"


def _compare(title, measure, large):
    """`measure` gives the seconds of each of its parts. A still smaller size warms it up."""
    results = []
    for size in (max(large // 100, 1), large // 10, large):
        clear("job", "end", "extracted")
        os.mkdir("job")
        os.chdir("job")
        results.append(measure(size))
        os.chdir("..")
    _, small, big = results
    for part in big:
        figures = f"{small[part]:.2f} s", f"{big[part]:.2f} s", f"{big[part] / small[part]:.1f}"
        row(title, part, *figures)
        title = ""


def _inspect():
    return {
        "`status`": seconds([CKPTWRAP, "status", "job.ckpt"]),
        "`verify`": seconds([CKPTWRAP, "verify", "job.ckpt"]),
        "`extract`": seconds([CKPTWRAP, "extract", "job.ckpt", "--to", "../extracted"]),
    }


def _life(command, plain, first_status, outputs, **settings):
    """A run that saves and leaves; then one that has only the checkpoint, and finishes."""
    parts = {}
    if plain:
        Path("../end").touch()
        parts["unwrapped"] = seconds(plain, **settings)
        clear("../end", *outputs)
    parts["run and save"] = seconds(command, first_status, **settings)
    assert status()["state"] == "resumable"
    parts |= _inspect()
    clear("../extracted", *outputs)
    Path("../end").touch()
    parts["resume and finish"] = seconds(command, **settings)
    assert status()["resumes"] == 1 and all(map(os.path.exists, outputs))
    return parts


@cache
def _bundle(folder):
    seconds([CKPTWRAP, "bundle", "-o", f"{folder}/bundle"])
    return f"{folder}/bundle"


def small_files():
    def own_saves(count, run=RUN, **settings):
        Path("make.py").write_text(MAKE_FILES.format(count=count))
        script = f"[ -f state ] || {sys.executable} make.py; echo > state; [ -f ../end ] || exit 85"
        plain = ["sh", "-c", script]
        options = ["--state", "state", *(() if settings else ("--output", "out"))]
        return _life([*run, *options, "--", *plain], plain, 85, ["out", "state"], **settings)

    def in_sandbox(count):
        run = _bundle(os.path.abspath("..")), *RUN[1:]
        return own_saves(count, run, env=slot_environment())

    def python(count):
        return _script(MAKE_FILES.format(count=count), ["out"])

    _compare("100,000 small files, `--output`", own_saves, 100_000)
    _compare("the same with the bundle, in a sandbox", in_sandbox, 100_000)
    _compare("the same from a Python script", python, 100_000)


def _script(source, outputs=()):
    Path("script.py").write_text(source + LEAVE)
    plain = [sys.executable, "script.py"]
    return _life([*RUN, "--", *plain], plain, 3, outputs)


def small_arrays():
    def python(count):
        return _script(f"import numpy\nparts = [numpy.random.rand(500) for _ in range({count})]\n")

    def matlab(count):
        Path("script.m").write_text(
            f"if ~ckpt_resuming(), parts = num2cell(rand(500, {count}), 1); end\n"
            "for k = ckpt_range(1:1e5)\n  if exist('../end', 'file'), break; end\n"
            f"  if k > 1 && system('{CKPTWRAP} status job.ckpt | grep -q resumable') == 0\n"
            "    exit(3);\n  end\n  ckpt_point(k);\nend\n"
            f"assert(numel(parts) == {count});\n"
        )
        command, environment = octave_command()
        return _life([*RUN, "--every", "0.5s", "--", *command], None, 3, [], env=environment)

    _compare("10,000 small arrays, Python", python, 10_000)
    _compare("10,000 small arrays, Octave", matlab, 10_000)


def trajectory():
    Path("part").write_bytes(os.urandom(10**8))

    def measure(parts):
        script = (
            f"[ -f state ] || cat $(yes ../part | head -{parts}) > frames; echo > state;"
            "[ -f ../end ] || exit 85"
        )
        plain = ["sh", "-c", script]
        command = [*RUN, "--state", "state", "--output", "frames", "--", *plain]
        return _life(command, plain, 85, ["frames", "state"])

    _compare("a 10 GB trajectory", measure, 100)


def generations():
    def measure(count):
        return _script(
            "import ckptwrap, numpy\nfield = numpy.zeros(10**5)\nlog = open('log', 'w')\n"
            f"for step in range({count}):\n    field[step] = step\n    print(step, file=log)\n"
            "    ckptwrap.save_now()\n",
            ["log"],
        )

    _compare("1,000 generations", measure, 1000)


def shipping():
    home = subprocess.check_output([TOP / "bin/setup", "amber"], text=True).strip()
    sander = f"{home}/bin/sander"
    for command in ["check", sander], ["stage", sander, "--to", "staged"], ["bundle", "-o", "b"]:
        clear("staged")
        row(
            f"`{command[0]}`",
            "sander" * (sander in command),
            "",
            f"{seconds([CKPTWRAP, *command]):.2f} s",
            "",
        )


MEASURES = small_files, small_arrays, trajectory, generations, shipping
