"""ckptwrap run"""

from ckptwrap import options
from ckptwrap.cli import Parser, inherited_environment
from ckptwrap.shipping.launcher import report_ready
from ckptwrap.supervisor.run import run
from ckptwrap.supervisor.signals import Signals


def execute(parser: Parser, words: list[str]) -> int:
    signals = Signals()
    report_ready()
    parser.usage = "%(prog)s [OPTIONS] -- PROGRAM [ARG...]"
    options.add_arguments(parser)
    own, argv = options.split_command(words)
    arguments = parser.parse(own)
    if not argv or not argv[0]:
        parser.error("name the program after --")
    return run(argv, options.load(arguments), inherited_environment(), signals)
