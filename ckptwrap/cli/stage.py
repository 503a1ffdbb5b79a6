"""ckptwrap stage"""

from ckptwrap.cli import Parser, report
from ckptwrap.cli.check import add_program_arguments, find_program, glibc_line
from ckptwrap.messages import byte_size, some
from ckptwrap.shipping.stage import stage


def execute(parser: Parser, words: list[str]) -> int:
    add_program_arguments(parser)
    parser.add_argument("--to", required=True, metavar="DIR", help="gets PROGRAM and lib/")
    arguments = parser.parse(words)
    program, environment = find_program(arguments)
    staged = stage(program, arguments.to, environment)
    count, size = len(staged.libraries), byte_size(staged.bytes)
    lines = [f"Staged {staged.program} and {count} libraries: {size}.", *glibc_line(staged.glibc)]
    if staged.replaced:
        lines.append(f"It replaced {some(staged.replaced)}.")
    report(arguments, staged, lines)
    return 0
