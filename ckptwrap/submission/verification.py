"""Reads the new file back, and holds it against the old one, job by job."""

import os

from ckptwrap.messages import Refusal
from ckptwrap.submission import policy, settings, syntax
from ckptwrap.submission.block import REPLACED
from ckptwrap.submission.jobs import ALIASES
from ckptwrap.submission.macros import is_known
from ckptwrap.submission.plan import Plan
from ckptwrap.submission.survey import Survey

_REPLACED = {*REPLACED, *(alias for key in REPLACED for alias in ALIASES.get(key, ()))}
_LISTS = ("transfer_input_files", "transfer_output_files")


def verify(old: Survey, new: Survey) -> None:
    if len(old.plans) != len(new.plans):
        raise Refusal(
            f"the new file would queue {len(new.plans)} jobs, and {old.file.path} queues "
            f"{len(old.plans)}. If its pattern matches the new file, narrow the pattern or use -o"
        )
    for before, after in zip(old.plans, new.plans, strict=True):
        if key := _changed(before, after):
            raise before.job.origin(key).refusal(
                f"ckptwrap cannot convert this and keep the meaning of {key}. Write it more "
                "plainly: in one line, in one syntax for all jobs, with no comma in a file's name"
            )


def _changed(before: Plan, after: Plan) -> str:
    old, new = before.job, after.job
    for key, value in old.values.items():
        if key not in _REPLACED and value and new.values.get(key) != value:
            return key
    if not after.is_wrapped or after.argv[1:] != before.argv[1:]:
        return "arguments"
    if os.path.basename(after.argv[0]) != os.path.basename(before.argv[0]):
        return "executable"
    for key in _LISTS:
        if not set(syntax.items(old[key])) <= set(syntax.items(new[key])):
            return key
    key = "transfer_output_remaps"
    if not syntax.remaps(old[key]).items() <= syntax.remaps(new[key]).items():
        return key
    if old["requirements"] not in new["requirements"] or new.values.get("my.requirements"):
        return "requirements"
    is_sent = before.sends_executable and not before.is_wrapped and not before.is_shared
    if is_sent and is_known(after.folder) and os.path.isdir(after.folder) and not after.head:
        return "executable"
    if new.values.get("my.onexitremove") or new.values.get("my.onexithold"):
        return "on_exit_remove"
    return next(iter(settings.lacking(after)), "") or policy.obstacle_to_new_slot(new)
