"""Sees that a checkpoint is the job's, before the job waits in a queue to be told otherwise."""

import os
from contextlib import chdir

from ckptwrap import files
from ckptwrap.messages import Refusal, some
from ckptwrap.store.reader import reading
from ckptwrap.submission import spool
from ckptwrap.submission.macros import is_known
from ckptwrap.submission.survey import Survey
from ckptwrap.supervisor import identity


def vouch(path: str, survey: Survey) -> str:
    """Returns the progress that the job will resume from."""
    manifest = spool.newest(path)
    if mirror := manifest.history.only_in:
        raise Refusal(f"{path} is only a note. Give --resume a copy of the checkpoint, {mirror}")
    with reading(path) as reader:
        _, whole = reader.newest_whole("stored") or (None, None)
    step = (whole or manifest).step
    if not whole or step.state != "resumable":
        state = {"finished": "is of a finished job", "empty": "holds no progress yet"}
        raise Refusal(f"{path} {state.get(step.state, 'is damaged')}. Leave --resume out")
    plan, *others = survey.plans
    if others:
        raise Refusal(
            f"a checkpoint is one job's, and {survey.file.path} queues {len(survey.plans)}. Make "
            f"a copy that queues only the job that ran {' '.join(step.identity.arguments)}"
        )
    if not plan.checkpoint:
        raise Refusal(
            "this job keeps its checkpoint on a shared file system, so nothing is sent. Write "
            f"--checkpoint {os.path.abspath(path)} instead of --resume"
        )
    if plan.checkpoint in plan.sandbox:
        raise Refusal(
            f"{survey.file.path} already sends a {plan.checkpoint}. Convert the original file, or "
            "take that off transfer_input_files"
        )
    with chdir(os.sep):  # the node's folder is not this one
        arguments = identity.arguments(plan.argv)
    if all(map(is_known, arguments)) and arguments[1:] != step.identity.arguments[1:]:
        difference = identity.describe_arguments(step.identity.arguments, arguments)
        raise Refusal(f"{path} is another job's: {difference}. Submit the file that it came from")
    restored = {entry.name for entry in step.files}.union(step.removed)
    changed = [
        name
        for name, digest in step.identity.inputs.items()
        if name not in restored and _digest(plan.here(name)) not in ("", digest)
    ]
    if changed:
        raise Refusal(
            f"{some(changed)} changed since {path} was saved. Put that back as it was, or leave "
            "--resume out to start over"
        )
    return step.progress


def _digest(path: str | None) -> str:
    if not path or not os.path.isfile(path):
        return ""
    with files.opened(path) as descriptor:
        return files.digest(descriptor)
