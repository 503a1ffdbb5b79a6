"""ckptwrap matlab-helpers"""

from ckptwrap.cli import Parser, add_json_flag, report
from ckptwrap.drivers.matlab.command import copy_helpers


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("--to", required=True, metavar="DIR", help="the folder to put them in")
    add_json_flag(parser)
    arguments = parser.parse(words)
    paths = copy_helpers(arguments.to)
    report(arguments, {"files": paths}, paths)
    return 0
