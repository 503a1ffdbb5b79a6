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
    own, argv = _split(words)
    arguments = parser.parse(own)
    if not argv or not argv[0]:
        parser.error("name the program after --")
    return run(argv, options.load(arguments), inherited_environment(), signals)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Our words and the program's. A value may start with a dash, as in --resume-args --restart."""
    own: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            break
        if not word.startswith("-"):
            if "--" in words and own:
                own.append(word)  # most likely a pattern that the shell has expanded
                continue
            return own, [word, *rest]
        if word in options.VALUE_FLAGS:
            value = next(rest, "--")
            own.append(word if value == "--" else f"{word}={value}")
            if value == "--":
                break
        else:
            own.append(word)
    return own, list(rest)
