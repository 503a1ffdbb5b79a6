"""ckptwrap submit"""

from ckptwrap import options
from ckptwrap.cli import Parser, add_json_flag, inherited_environment, report
from ckptwrap.submission import require_bindings


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("file")
    parser.add_argument("-o", dest="out", metavar="OUT", help="the file to write: NAME.ckpt.sub")
    parser.add_argument("--no-submit", action="store_true", help="only write it")
    parser.add_argument(
        "--allow-unprotected", action="store_true", help="take a job that nothing protects"
    )
    parser.add_argument("--resume", metavar="FILE", help="carry on from this checkpoint")
    parser.add_argument(
        "--bundle", metavar="URL|PATH", help="where the nodes find ckptwrap, instead of a copy"
    )
    add_json_flag(parser)
    options.add_arguments(parser)
    arguments = parser.parse(options.with_values_joined(words))

    require_bindings()
    from ckptwrap.submission import conversion, request

    facts, lines = conversion.submit(
        arguments.file,
        arguments.out,
        request.load(arguments, inherited_environment()),
        allow_unprotected=arguments.allow_unprotected,
        resume=arguments.resume,
        no_submit=arguments.no_submit,
    )
    report(arguments, facts, lines)
    return 0
