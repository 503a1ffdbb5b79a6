"""ckptwrap stage"""

from ckptwrap.cli import Parser, inherited_environment, report
from ckptwrap.cli.check import add_program_arguments, find_program, glibc_line
from ckptwrap.messages import byte_size, some
from ckptwrap.shipping import locate
from ckptwrap.shipping.dependencies import examine
from ckptwrap.shipping.stage import stage


def execute(parser: Parser, words: list[str]) -> int:
    add_program_arguments(parser)
    parser.add_argument("--to", required=True, metavar="DIR", help="gets PROGRAM and lib/")
    arguments = parser.parse(words)
    program, environment = find_program(arguments)
    # Copies in ./lib may be left from an earlier staging, so they are only a last resort.
    own = locate.with_libraries(inherited_environment(), None, arguments.lib_dir)
    staged = stage(program, arguments.to, environment if examine(program, own).problems else own)
    count, size = len(staged.libraries), byte_size(staged.bytes)
    lines = [f"Staged {staged.program} and {count} libraries: {size}.", *glibc_line(staged.glibc)]
    if staged.replaced:
        lines.append(f"It replaced {some(staged.replaced)}.")
    report(arguments, staged, lines)
    return 0
