"""What became of each second that a job ran, as far as its log can show.

A log never shows a program resuming. It shows checkpoints: HTCondor's own, and uploads after
which the job ran on, which only `checkpoint_exit_code` brings about. Files sent at an eviction may
be a checkpoint or mere output, so they count only for a job that has been seen to checkpoint.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from ckptwrap.messages import NEW_SLOT, SAVED
from ckptwrap.submission.logs.lives import TOGETHER_SECONDS, Ending, Job, Run

Fate = Literal["kept", "lost", "unknown", "failed", "running"]
_PARTING_SECONDS = 5  # from the upload at an eviction to the eviction's event
_ORDERLY = Ending.EVICTED, Ending.HELD, Ending.REMOVED, Ending.ERROR


class Entry(msgspec.Struct, gc=False):
    """A run is kept up to `kept_until`. The rest of it met this fate."""

    run: Run
    checkpoints: list[int]
    kept_until: int
    fate: Fate

    @property
    def has_nothing_saved(self) -> bool:
        return self.fate == "lost" and not self.checkpoints


class Account(msgspec.Struct, gc=False):
    job: Job
    entries: list[Entry]
    seconds: dict[str, int]
    checkpoints: int


def draw_up(job: Job) -> Account:
    saves = [_saves(run) for run in job.runs]
    does_checkpoint = any(sure for sure, _ in saves)
    has_sent = any(run.sent and run.is_eviction for run in job.runs)

    entries = []
    for run, (sure, parting) in zip(job.runs, saves, strict=True):
        if does_checkpoint and parting is not None:
            sure.append(parting)
        kept_until = max(sure, default=run.start)
        fate: Fate = "lost"
        if run.ending is Ending.NONE_YET:
            fate = "running"
        elif run.ending is Ending.TERMINATED:
            fate = "failed" if run.status or run.signal else "kept"
        elif run.ending is Ending.REQUEUED:
            if run.status in (SAVED, NEW_SLOT):
                fate = "kept" if sure else "unknown"
        elif parting is not None and run.end - parting <= _PARTING_SECONDS:
            fate = "kept" if does_checkpoint else "unknown"
        elif parting is not None and not does_checkpoint:
            fate = "unknown"
        elif does_checkpoint and run.denies_checkpoint:
            fate = "lost"  # Standard Universe, whose bytes sent are the job's ordinary writes
        elif not job.logs_transfers and not run.has_failed_upload:
            fate = "unknown" if (has_sent if run.sent is None else run.sent) else "lost"
        entries.append(Entry(run, sure, kept_until, fate))

    seconds = dict.fromkeys(("kept", "lost", "unknown", "failed", "running", "held"), 0)
    for name, start, end in spans(job, entries):
        seconds[name] += end - start
    seconds["waiting"] = max(0, job.last - job.first - sum(seconds.values()))
    return Account(job, entries, seconds, sum(len(entry.checkpoints) for entry in entries))


def spans(job: Job, entries: list[Entry]) -> Iterator[tuple[str, int, int]]:
    for entry in entries:
        yield "kept", entry.run.start, entry.kept_until
        yield entry.fate, entry.kept_until, entry.run.end
    for hold in job.holds:
        yield "held", hold.start, job.last if hold.end is None else hold.end


def _saves(run: Run) -> tuple[list[int], int | None]:
    """The times of sure checkpoints, and of an upload that may have come with the eviction."""
    uploads = [] if run.sent == 0 else run.uploads.copy()
    parting = None
    if run.checkpoints:
        return sorted({*run.checkpoints, *uploads[:-1]}), None
    if uploads and run.ending in (Ending.TERMINATED, Ending.REQUEUED):
        uploads.pop()  # the outputs, which go home and not to the next run
    elif uploads and not run.has_failed_upload and run.ending in _ORDERLY:
        parting = uploads.pop() if run.end - uploads[-1] <= TOGETHER_SECONDS else None
    return uploads, parting
