"""ckptwrap extract"""

from ckptwrap.cli import Parser, add_json_flag, report
from ckptwrap.store.reader import reading
from ckptwrap.store.restore import extract


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("checkpoint")
    parser.add_argument("--to", required=True, metavar="DIR", help="the folder to put them in")
    add_json_flag(parser)
    arguments = parser.parse(words)
    with reading(arguments.checkpoint) as reader:
        paths = extract(reader, arguments.to)
    report(arguments, {"files": paths}, paths)
    return 0
