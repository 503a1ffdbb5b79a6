"""Runs a program that cannot be checkpointed. After an eviction it starts over, cleanly."""

from ckptwrap.drivers.base import Driver, Exit, Job, Launch, Outcome, Saved, Snapshot, Verdict
from ckptwrap.messages import SAVED


class Unprotected(Driver):
    name = "none"
    fidelity = "unprotected"

    def __init__(self, job: Job, reason: str) -> None:
        super().__init__(job)
        self.unprotected_reason = reason

    def prepare(self, saved: Saved | None) -> Launch:
        return Launch(self.job.argv)

    def request_save(self, eviction_signal: int | None) -> None:
        if eviction_signal:
            self.running.tree.send(eviction_signal)

    def next_save_in(self) -> float:
        return 0.0  # it gets the grace time to tidy up, as it would without ckptwrap

    def conclude(self, ended: Exit) -> Outcome:
        if ended.status == 0 and not ended.maybe_signalled:
            return Outcome(Verdict.FINISHED)
        # Exit 85 is the program's own word that its files are a checkpoint.
        snapshot = Snapshot("the program's own checkpoint") if ended.status == SAVED else None
        return Outcome(Verdict.INTERRUPTED if ended.evicting else Verdict.FAILED, snapshot)
