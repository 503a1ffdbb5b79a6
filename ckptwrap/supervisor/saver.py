"""Puts snapshots and the job's history into the checkpoint."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ckptwrap import files, globs
from ckptwrap.drivers.base import Snapshot
from ckptwrap.messages import explain, say
from ckptwrap.store.layout import Flags
from ckptwrap.store.records import Ending, Entry, History, Manifest, Step
from ckptwrap.store.writer import Writer
from ckptwrap.supervisor.context import Context

_CLOCK_TICK_NS = 2 * 10**9  # a file this fresh could change again and keep its time stamp
_DEAD_SPACE_WHILE_RUNNING = 1.0  # as a share of the live data
_DEAD_SPACE_IN_UPLOAD = 0.1


class Staged(NamedTuple):
    """A snapshot that is in the file, but is not part of the checkpoint until it is committed."""

    snapshot: Snapshot
    step: Step
    signatures: dict[str, files.Signature]
    seconds: float


class Saver:
    """A failure to save is reported here and goes no further: the last commit stays good."""

    def __init__(self, context: Context, store: Writer, manifest: Manifest) -> None:
        self._context = context
        self._store = store
        self.manifest = manifest
        self.staged: Staged | None = None
        self._signatures: dict[str, files.Signature] = {}  # of the files as committed
        self._counted_until = time.monotonic()
        self._last_failure = ""

    @property
    def history(self) -> History:
        return self.manifest.history

    @property
    def checkpoint_bytes(self) -> int:
        return self._store.size

    def spoiled_inputs(self) -> list[str]:
        """Inputs that changed after the last commit, and of which the checkpoint has no copy."""
        step = self.manifest.step
        held = {entry.name for entry in (*step.files, *step.baseline.originals)}.union(step.removed)
        touched = self._context.workspace.touched()
        return [name for name in touched if name not in held and step.baseline.present.get(name)]

    def saved_snapshot(self) -> Snapshot | None:
        step = self.manifest.step
        if step.state != "resumable":
            return None
        buffers = {entry.name: self._store.content(entry) for entry in step.buffers}
        return Snapshot(step.progress, step.meta, buffers)

    @contextmanager
    def _reporting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.staged = None
            self._store.discard()
            self.report_failure(what, error)

    def report_failure(self, what: str, error: OSError) -> None:
        message = f"could not {what}: {explain(error)}. The last good checkpoint is kept"
        if message != self._last_failure:
            self._last_failure = message
            say(message)

    def stage(self, snapshot: Snapshot) -> bool:
        self.staged = None
        self._store.discard()
        started = time.monotonic()
        with self._reporting_failure("save"):
            old, workspace = self.manifest.step, self._context.workspace
            entries, signatures = self._put_files(snapshot)
            earlier = {entry.name: entry for entry in old.buffers}
            gone = {*old.removed, *workspace.touched(), *(entry.name for entry in old.files)}
            step = replace(
                old,
                state="resumable",
                progress=snapshot.progress,
                meta=snapshot.meta,
                files=entries,
                removed=sorted(n for n in gone & old.baseline.present.keys() if _is_gone(n)),
                buffers=[
                    self._store.put_bytes(name, data, earlier.get(name))
                    for name, data in snapshot.buffers.items()
                ],
                stdout_bytes=self._context.stdout_bytes() or 0,
            )
            self.staged = Staged(snapshot, step, signatures, time.monotonic() - started)
        return self.staged is not None

    def _put_files(self, snapshot: Snapshot) -> tuple[list[Entry], dict[str, files.Signature]]:
        earlier = {entry.name: entry for entry in self.manifest.step.files}
        settled_before = time.time_ns() - _CLOCK_TICK_NS
        entries, signatures = [], {}
        appended = {globs.relative(name): size for name, size in snapshot.appended.items()}
        for name, size in appended.items():
            if size:
                entries.append(
                    self._store.put_file(name, earlier.get(name), size, append_only=True)
                )
        for name, status in self._context.workspace.job_files().items():
            if name in appended:
                continue
            if stat.S_ISDIR(status.st_mode):
                entries.append(Entry(name, "folder"))
            elif stat.S_ISLNK(status.st_mode):
                entries.append(Entry(name, "link", target=os.readlink(name)))
            else:
                signature = files.signature(status)
                unchanged = self._signatures.get(name) == signature and self._store.may_reuse
                old = earlier.get(name)
                entries.append(old if old and unchanged else self._store.put_file(name, old))
                if status.st_ctime_ns < settled_before:
                    signatures[name] = signature
        return entries, signatures

    def commit(self) -> bool:
        """Make the staged snapshot the newest generation."""
        assert self.staged
        staged, self.staged = self.staged, None
        started = time.monotonic()
        self._count_time()
        history = replace(self.history, checkpoints=self.history.checkpoints + 1)
        history.commit_seconds = max(history.commit_seconds, staged.seconds)
        manifest = Manifest([*self.manifest.steps[:-1], staged.step], history)
        with self._reporting_failure("save"):
            self._store.commit(manifest, self._flags(staged.step))
            self.manifest, self._signatures, self._last_failure = manifest, staged.signatures, ""
            history.commit_seconds = staged.seconds + time.monotonic() - started
        return self.manifest is manifest

    def _flags(self, step: Step) -> Flags:
        changed = {*step.removed, *self._context.workspace.touched()}
        changed.update(entry.name for entry in step.files)
        digests = step.baseline.present | step.identity.inputs
        return Flags.CHANGED_INPUTS if any(map(digests.get, changed)) else Flags(0)

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.run_seconds += now - self._counted_until
        self._counted_until = now

    def _amend(self) -> None:
        with self._reporting_failure("update the checkpoint's history"):
            self._store.amend(self.manifest, self._flags(self.manifest.step))

    def record_start(self) -> None:
        """Count how the last run ended. From here on, a kill leaves no ending behind."""
        history, ending = self.history, self.history.ending
        if ending and ending.how == "restart" and ending.slot == self._context.scheduler.slot:
            history.restart_seconds = max(time.time() - ending.time, 0.0)
        elif not ending or ending.how != "failed":
            history.evictions += 1
        if self.manifest.step.state == "resumable":
            history.resumes += 1
            history.note(time.time(), f"resumed from {self.manifest.step.progress}")
        history.ending = None
        self._amend()

    def record_ending(self, how: Literal["evicted", "restart", "failed"], since: float) -> None:
        """`since` is when the program last did useful work, by the wall clock."""
        self.staged = None
        self._store.discard()
        self._count_time()
        touched = self._context.workspace.touched()
        self.history.ending = Ending(how, since, self._context.scheduler.slot, touched)
        if how != "restart":
            self.history.note(time.time(), how)
        self._amend()

    def compact(self, for_upload: bool = False) -> None:
        tolerance = _DEAD_SPACE_IN_UPLOAD if for_upload else _DEAD_SPACE_WHILE_RUNNING
        with self._reporting_failure("reclaim space in the checkpoint"):
            started = time.monotonic()
            if self._store.compact(tolerance):
                self.history.commit_seconds += time.monotonic() - started
                self.manifest.steps = self._store.manifest(self._store.header.newest).steps

    def record_finish(self) -> None:
        """Shrink the checkpoint to the history and the outputs' hashes, once those are on disk."""
        workspace, old = self._context.workspace, self.manifest.step
        self._count_time()
        self.history.ending = None
        self.history.note(time.time(), "finished")
        baseline = replace(old.baseline, originals=[])
        step = Step(old.identity, old.driver, old.fidelity, baseline, state="finished")
        try:
            for name in workspace.job_files():
                if digest := workspace.digest(name):
                    files.sync(name)
                    step.outputs[name] = digest
            manifest = Manifest([*self.manifest.steps[:-1], step], self.history)
            self.manifest = self._store.begin(lambda: (manifest, Flags.FINISHED))
        except OSError as error:
            # Left as it is, the checkpoint would have the next run undo the results.
            say(f"the job finished, but that could not be recorded: {explain(error)}")
            os.truncate(self._store.path, 0)


def _is_gone(name: str) -> bool:
    return not os.path.lexists(name)
