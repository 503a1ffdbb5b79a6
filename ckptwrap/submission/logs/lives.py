"""Each job's life, put together from the events. Nothing is judged here."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from typing import Literal

import msgspec

from ckptwrap.submission.logs import events
from ckptwrap.submission.logs.events import Event

# Different daemons tell of one ending, each in an event of its own, this close together.
TOGETHER_SECONDS = 60
_EVICTED_AFTER_CHECKPOINT = 1025
_FAILED_TRANSFER = re.compile(r"failed to (send|receive|transfer)|files failure", re.IGNORECASE)
_NODE = re.compile(r"DAG Node: (\S+)")


class Ending(Enum):
    NONE_YET = auto()
    EVICTED = auto()
    MACHINE_LOST = auto()
    ERROR = auto()
    UNRECORDED = auto()  # the next thing in the log is another start
    HELD = auto()
    REMOVED = auto()
    REQUEUED = auto()  # it exited, and the submit file had it run again
    TERMINATED = auto()


class Use(msgspec.Struct, gc=False):
    """The peaks and the latest requests, in the units of an Event. Zero means not known."""

    image: float = 0
    memory: float = 0
    memory_request: float = 0
    disk: float = 0
    disk_request: float = 0
    cpus: float = 0
    cpus_request: float = 0

    def add(self, event: Event) -> None:
        self.memory = max(self.memory, event.memory or 0)
        self.disk = max(self.disk, event.disk or 0)
        self.cpus = max(self.cpus, event.cpus or 0)
        self.memory_request = event.memory_request or self.memory_request
        self.disk_request = event.disk_request or self.disk_request
        self.cpus_request = event.cpus_request or self.cpus_request


class Run(msgspec.Struct, gc=False):
    """One stay in a slot. Restarts after exit 85 happen within it."""

    start: int
    end: int
    has_started: bool
    ending: Ending = Ending.NONE_YET
    checkpoints: list[int] = []  # those that HTCondor itself calls so
    uploads: list[int] = []
    sent: float | None = None
    reason: str = ""
    status: int | None = None
    signal: int | None = None
    is_eviction: bool = False
    has_eviction_event: bool = False
    denies_checkpoint: bool = False
    has_failed_upload: bool = False

    def blame(self, time: int, reason: str) -> None:
        self.reason = self.reason or reason
        # "Finished transferring" is logged for a failure too.
        if not self.has_failed_upload and _FAILED_TRANSFER.search(reason):
            self.has_failed_upload = True
            if self.uploads and time - self.uploads[-1] <= TOGETHER_SECONDS:
                self.uploads.pop()


class Hold(msgspec.Struct, gc=False):
    start: int
    end: int | None
    reason: str
    code: int
    subcode: int
    use: Use


class Job(msgspec.Struct, gc=False):
    id: str
    first: int
    last: int
    state: Literal["idle", "running", "held", "finished", "failed", "removed"] = "idle"
    node: str = ""
    has_beginning: bool = False
    logs_transfers: bool = False  # not before HTCondor 8.9, and not in a DAG's own log
    runs: list[Run] = []
    holds: list[Hold] = []
    use: Use = msgspec.field(default_factory=Use)
    error: str = ""  # reported by the node, and not yet followed by an ending
    removal: str = ""

    @property
    def has_left(self) -> bool:
        return self.state in ("finished", "failed", "removed")


def follow(timed_events: Iterable[tuple[int, Event]]) -> list[Job]:
    jobs: list[Job] = []
    latest: dict[tuple[int, int], Job] = {}
    for time, event in timed_events:
        key = event.cluster, event.process
        job = latest.get(key)
        # A log that is appended to for years, or from two pools, can hold one number twice.
        if job is None or (event.kind == events.SUBMITTED and job.has_beginning):
            job = latest[key] = Job(f"{event.cluster}.{event.process}", time, time)
            jobs.append(job)
        if event.kind == events.SUBMITTED:
            job.has_beginning = True
            job.node = "".join(_NODE.findall(event.reason)[:1])
        elif not job.has_left:
            if time > job.last:  # clocks are set back in autumn
                job.last = time
            _STEPS[event.kind](job, event)
    return jobs


def _executing(job: Job, event: Event) -> None:
    if job.state == "running":
        if job.runs[-1].start == job.last:
            return  # written twice
        job.runs[-1].ending = Ending.UNRECORDED
    _released(job, event)
    job.runs.append(Run(job.last, job.last, True))
    job.state, job.error = "running", ""


def _size(job: Job, event: Event) -> None:
    job.use.image = max(job.use.image, event.image or 0)
    job.use.memory = max(job.use.memory, event.memory or 0)
    if job.state == "running":
        job.runs[-1].end = job.last


def _transfer(job: Job, event: Event) -> None:
    job.logs_transfers = True
    if event.transfer == events.OUTPUT_FINISHED and (run := _current(job)):
        run.uploads.append(job.last)
        run.end = job.last


def _checkpointed(job: Job, event: Event) -> None:
    if run := _current(job):
        run.checkpoints.append(job.last)
        run.end = job.last


def _disconnected(job: Job, event: Event) -> None:
    if (run := _current(job)) and run.uploads[-1:] == [job.last]:
        run.uploads.pop()  # the break may be what ended it


def _remote_error(job: Job, event: Event) -> None:
    if event.code == _EVICTED_AFTER_CHECKPOINT:
        _checkpointed(job, event)
    elif event.is_critical:
        job.error = event.reason


def _evicted(job: Job, event: Event) -> None:
    run = _current(job)
    if run and run.has_eviction_event:
        run = None  # this is another, which came before the program could start
    if event.is_requeued:
        ending = Ending.REQUEUED
    elif run and run.ending is not Ending.NONE_YET:
        ending = run.ending
    else:
        ending = Ending.ERROR if job.error else Ending.EVICTED
    run = _end(job, event, ending, run)
    run.is_eviction, run.has_eviction_event = not event.is_requeued, True
    run.denies_checkpoint = event.denies_checkpoint
    if event.is_checkpointed or event.code == _EVICTED_AFTER_CHECKPOINT:
        if not run.checkpoints or job.last - run.checkpoints[-1] > TOGETHER_SECONDS:
            run.checkpoints.append(job.last)
        run.checkpoints[-1] = run.end


def _failed(job: Job, event: Event) -> None:
    run = job.runs[-1] if job.state == "running" else None
    if event.kind == events.RECONNECT_FAILED:
        _end(job, event, Ending.MACHINE_LOST, run).is_eviction = True
    else:
        event.reason = event.reason or "HTCondor gave no reason"
        _end(job, event, Ending.ERROR, run)


def _held(job: Job, event: Event) -> None:
    if job.state != "held":
        _cut_short(job, event, Ending.HELD)
        use = msgspec.structs.replace(job.use)
        job.holds.append(Hold(job.last, None, event.reason, event.code, event.subcode, use))
        job.state = "held"


def _released(job: Job, event: Event) -> None:
    if job.state == "held":
        job.holds[-1].end, job.state = job.last, "idle"


def _removed(job: Job, event: Event) -> None:
    _cut_short(job, event, Ending.REMOVED)
    job.state, job.removal = "removed", event.reason


def _terminated(job: Job, event: Event) -> None:
    _end(job, event, Ending.TERMINATED, job.runs[-1] if job.state == "running" else None)
    job.state = "failed" if event.status or event.signal else "finished"


def _skipped(job: Job, event: Event) -> None:
    job.state = "finished"


def _current(job: Job) -> Run | None:
    """The run that is under way, or whose ending is still being told."""
    if job.state == "running" or (job.runs and job.last - job.runs[-1].end <= TOGETHER_SECONDS):
        return job.runs[-1]
    return None


def _cut_short(job: Job, event: Event, ending: Ending) -> None:
    """A hold or a removal. The eviction or error just before it is part of it."""
    run = _current(job)
    if run and run.ending not in (Ending.REQUEUED, Ending.HELD):
        _end(job, event, ending, run)


def _end(job: Job, event: Event, ending: Ending, run: Run | None) -> Run:
    if not run:
        run = Run(job.last, job.last, False)
        job.runs.append(run)
    if job.state == "running":
        run.end, job.state = job.last, "idle"
    run.ending = ending
    run.blame(job.last, event.reason or job.error)
    job.error = ""
    run.status, run.signal = event.status, event.signal
    if event.sent is not None:
        run.sent = event.sent
    job.use.add(event)
    return run


_STEPS = {
    events.EXECUTING: _executing,
    events.NOT_EXECUTABLE: _failed,
    events.CHECKPOINTED: _checkpointed,
    events.EVICTED: _evicted,
    events.TERMINATED: _terminated,
    events.SIZE: _size,
    events.SHADOW_EXCEPTION: _failed,
    events.REMOVED: _removed,
    events.HELD: _held,
    events.RELEASED: _released,
    events.REMOTE_ERROR: _remote_error,
    events.DISCONNECTED: _disconnected,
    events.RECONNECT_FAILED: _failed,
    events.TRANSFER: _transfer,
    events.SKIPPED: _skipped,
}
