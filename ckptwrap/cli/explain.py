"""ckptwrap explain"""

import argparse
import os

import msgspec

from ckptwrap.cli import Parser, add_json_flag
from ckptwrap.messages import Refusal, say, some
from ckptwrap.submission.logs import lives, reading, reports

_PICTURES = ".png", ".svg", ".pdf"


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("logs", nargs="*", metavar="LOG", help="the file that `log =` names")
    parser.add_argument(
        "--job",
        action="append",
        default=[],
        metavar="ID",
        help="only this job, cluster or DAG node (repeatable)",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const="",
        metavar="FILE",
        help="draw a time line: .png, .svg or .pdf (by default LOG.png, in this folder)",
    )
    add_json_flag(parser)
    arguments = parser.parse(words)
    picture = _picture(arguments)
    if not arguments.logs:
        parser.error("name the job log")
    jobs = _chosen(lives.follow(reading.read(arguments.logs)), set(arguments.job))
    stories = [reports.story(job) for job in jobs]
    if picture:
        from ckptwrap.submission.logs import plot  # matplotlib takes half a second to load

        plot.draw([story.account for story in stories], picture, picture[-3:].lower())
        say(f"the time line is in {picture}")
    if arguments.json:  # `report` would take seconds over thousands of jobs
        print(msgspec.json.format(msgspec.json.encode(reports.facts(stories))).decode())
    else:
        print("\n".join(reports.lines(stories)))
    return 0


def _picture(arguments: argparse.Namespace) -> str | None:
    name: str | None = arguments.plot
    if name is None or name.lower().endswith(_PICTURES):
        if name and not os.path.isdir(os.path.dirname(name) or os.curdir):
            raise Refusal(f"there is no folder for {name}. Make it, or give --plot another name")
        return name
    if name and not os.path.isfile(name) and arguments.logs:
        raise Refusal(f"cannot draw {name}. Give --plot a name that ends in .png, .svg or .pdf")
    if name:  # as in `explain --plot job.log`
        arguments.logs.insert(0, name)
    return f"{os.path.basename(arguments.logs[0])}.png" if arguments.logs else None


def _chosen(jobs: list[lives.Job], wanted: set[str]) -> list[lives.Job]:
    def names(job: lives.Job) -> set[str]:
        return {job.id, job.id.partition(".")[0], job.node}

    if not wanted:
        return jobs
    if absent := wanted.difference(*map(names, jobs)):
        known = some(job.id for job in jobs) or "none"
        raise Refusal(f"the log holds no job {some(absent)}. Its jobs are: {known}")
    return [job for job in jobs if wanted & names(job)]
