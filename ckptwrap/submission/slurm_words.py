"""The options of sbatch and srun, and what else may stand before a program."""

import argparse
import os
import re
import shlex
from typing import NamedTuple, NoReturn

from ckptwrap.messages import Refusal
from ckptwrap.submission.shell import Command

_VALUES = "array a,chdir D,cpus-per-task c,input i,job-name J,nodes N,ntasks n,time t"
_LONG_VALUES = ("ntasks-per-node", "open-mode", "signal")
# Each of these hands over to the rest of its line. Listed are its options that take no value.
_LAUNCHERS = {
    "time": "-p",
    "exec": "",
    "nohup": "",
    "env": "-i",
    "nice": "-[0-9]+",
    "stdbuf": "",
    "taskset": "",
    "numactl": "-[al]|--(all|localalloc)",
    "srun": "-[EHIKOQXZklsuv]+|--(bcast|compress|contiguous|disable-status|exact|exclusive"
    "|kill-on-bad-exit|label|multi-prog|nice|no-kill|overcommit|overlap|oversubscribe|preserve-env"
    "|propagate|pty|quiet|quit-on-interrupt|resv-ports|spread-job|unbuffered|use-min-nodes|verbose"
    "|immediate|whole|x11)",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. Correct that option")


def settings(words: list[str]) -> argparse.Namespace:
    """Those that matter here. As in Slurm, the last of each counts."""
    parser = Parser(add_help=False, allow_abbrev=False)
    for name, letter in map(str.split, _VALUES.split(",")):
        parser.add_argument(f"--{name}", f"-{letter}")
    for name in _LONG_VALUES:
        parser.add_argument(f"--{name}")
    parser.add_argument("--requeue", action=argparse.BooleanOptionalAction)
    return parser.parse_known_args(words)[0]


def directives(text: str) -> tuple[argparse.Namespace, int]:
    """What the #SBATCH lines ask for, and the number of lines up to the last that Slurm reads."""
    words, end = [], 1
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("#SBATCH"):
            try:
                words += shlex.split(line.removeprefix("#SBATCH"), comments=True)
            except ValueError:
                raise Refusal(f"line {number} has a quote that is not closed. Close it") from None
            end = number
        elif line.strip() and not line.lstrip().startswith("#"):
            break
    if {"hetjob", "packjob"} & set(words):
        raise Refusal("a heterogeneous job cannot be converted. Submit its parts one by one")
    return settings(words), end


def limit_seconds(time: str | None) -> int | None:
    """From Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time or "")
    if not match:
        return None
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(map(int.__mul__, parts, units)) or None


def end_tasks(array: str | None) -> list[str]:
    """The first and the last number in an array such as 1-99:2%5."""
    numbers = []
    for first, last, step in re.findall(r"(?<![%\d])(\d+)(?:-(\d+)(?::(\d+))?)?", array or ""):
        tasks = range(int(first), int(last or first) + 1, int(step or 1) or 1)
        numbers += [*tasks[:1], *tasks[-1:]]
    return list(dict.fromkeys(map(str, numbers[:1] + numbers[-1:])))


class Launch(NamedTuple):
    """Where the parts of a command begin, counted in words."""

    launchers: dict[str, int]
    program: int
    srun_words: list[str]


def launch_of(command: Command) -> Launch:
    argv, index = command.argv, 0
    launchers: dict[str, int] = {}
    srun_words: list[str] = []
    while index < len(argv) and (name := os.path.basename(argv[index])) in _LAUNCHERS:
        launchers[name] = start = index
        index += 1
        while index < len(argv) and re.match(r"-|\w+=", word := argv[index]):
            has_value = re.fullmatch(r"-\w|--[\w-]+", word)
            index += 2 if has_value and not re.fullmatch(_LAUNCHERS[name], word) else 1
        if name == "taskset" and index == start + 1:
            index += 1  # its mask
        if name == "srun":
            srun_words = argv[start + 1 : index]
    return Launch(launchers, min(index, len(argv)), srun_words)


def program_words(command: Command) -> list[str]:
    return command.argv[launch_of(command).program :]
