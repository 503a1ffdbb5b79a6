"""ckptwrap check"""

import argparse

import msgspec

from ckptwrap.cli import Parser, add_json_flag, inherited_environment, report
from ckptwrap.messages import Refusal
from ckptwrap.shipping import locate
from ckptwrap.shipping.dependencies import examine


def add_program_arguments(parser: Parser) -> None:
    parser.add_argument("program")
    parser.add_argument(
        "--lib-dir", action="append", default=[], metavar="DIR", help="seek libraries here too"
    )
    add_json_flag(parser)


def find_program(arguments: argparse.Namespace) -> tuple[str, dict[str, str]]:
    """The program's path, and the environment that `run` would give it."""
    environment = inherited_environment()
    try:
        path = locate.program(arguments.program, environment)
    except Refusal as refusal:
        raise Refusal(str(refusal)) from None  # 126 and 127 are statuses of `run` alone
    return path, locate.with_libraries(environment, path, arguments.lib_dir)


def glibc_line(version: str | None) -> list[str]:
    return [f"It needs glibc {version} or newer."] if version else []


def execute(parser: Parser, words: list[str]) -> int:
    add_program_arguments(parser)
    arguments = parser.parse(words)
    found = examine(*find_program(arguments))
    if found.problems:
        lines = [f"{problem}." for problem in found.problems]
    elif found.machine:
        lines = [f"{found.program} ({found.machine}): all {len(found.libraries)} libraries found."]
    else:
        lines = [f"{found.program} is a script. Check the programs that it starts, too."]
    facts = {"ok": not found.problems, **msgspec.structs.asdict(found)}
    report(arguments, facts, lines + glibc_line(found.glibc))
    return 1 if found.problems else 0
