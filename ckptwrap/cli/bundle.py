"""ckptwrap bundle"""

from ckptwrap.cli import Parser, add_json_flag, inherited_environment, report
from ckptwrap.messages import byte_size
from ckptwrap.shipping.bundle import build


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    add_json_flag(parser)
    arguments = parser.parse(words)
    bundle = build(arguments.output, inherited_environment())
    lines = [
        f"Wrote {bundle.path}: {byte_size(bundle.bytes)}, for {bundle.machine} Linux.",
        "It runs on nodes with glibc 2.17, or any other: it carries its own C library.",
    ]
    report(arguments, bundle, lines)
    return 0
