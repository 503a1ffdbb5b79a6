"""ckptwrap fetch"""

import os

from ckptwrap.cli import Parser, add_json_flag, report
from ckptwrap.messages import byte_size
from ckptwrap.submission import spool


def execute(parser: Parser, words: list[str]) -> int:
    parser.add_argument("job", help="its number in condor_q, such as 1234.0")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write: JOB.ckpt")
    add_json_flag(parser)
    arguments = parser.parse(words)
    job = spool.job_id(arguments.job)
    path = arguments.output or f"{job}.ckpt"
    manifest = spool.fetch(job, path)
    step, size, elsewhere = manifest.step, os.path.getsize(path), manifest.history.only_in
    state = f"{step.state} from {step.progress}" if step.progress else step.state
    if elsewhere:
        state = f"only a note. The checkpoint is {elsewhere}, which cannot be read from here"
    facts = {"job": job, "checkpoint": path, "bytes": size, "state": step.state}
    facts |= {"progress": step.progress, "only_in": elsewhere or None}
    report(arguments, facts, [f"Wrote {path}, {byte_size(size)}: {state}."])
    return 0
