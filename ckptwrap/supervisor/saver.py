"""Puts snapshots and the job's history into the checkpoint."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ckptwrap import files, globs
from ckptwrap.drivers.base import Saved, Snapshot
from ckptwrap.messages import Refusal, explain, say
from ckptwrap.store.chunking import File, Source
from ckptwrap.store.layout import Flags
from ckptwrap.store.reader import Sink, pieces_of
from ckptwrap.store.records import Ending, Entry, History, Manifest, Step
from ckptwrap.store.writer import Writer
from ckptwrap.supervisor import pace
from ckptwrap.supervisor.context import Context
from ckptwrap.supervisor.overlap import Needless, Overlap
from ckptwrap.supervisor.sources import Sources

_CLOCK_TICK_NS = 2 * 10**9  # a file this fresh could change again and keep its time stamp
_DEAD_SPACE_WHILE_RUNNING = 1.0  # as a share of the live data
_DEAD_SPACE_IN_UPLOAD = 0.1
_MOST_UPLOADED_FALLBACK_BYTES = 64 << 20
_MOST_STAGED_BYTES = 64 << 20
_BULKY_BYTES = 32 << 20

Signatures = dict[str, files.Signature]


class Staged(NamedTuple):
    """A snapshot that is in the file, but is not part of the checkpoint until it is committed."""

    snapshot: Snapshot
    step: Step
    signatures: Signatures
    seconds: float


class Saver:
    """A failure to save is reported here and goes no further: the last commit stays good."""

    def __init__(
        self,
        context: Context,
        store: Writer,
        manifest: Manifest,
        sources: Sources,
        out_of_time: Callable[[], bool],
    ) -> None:
        self._out_of_time = out_of_time
        self._context = context
        self._sources = sources
        self._store = store
        self.manifest = manifest
        self._staged: list[Staged] = []  # at most a sound one, and a provisional one after it
        self.has_progressed = False
        self._is_current = False  # the last snapshot that was offered is committed
        self._signatures: Signatures = {}  # of the files as committed
        self._counted_until = time.monotonic()
        self._last_failure = ""
        self.on_commit: Callable[[], None] = lambda: None

    @property
    def history(self) -> History:
        return self.manifest.history

    @property
    def sound(self) -> Staged | None:
        """The newest staged snapshot that the driver vouches for."""
        return next((x for x in reversed(self._staged) if not x.snapshot.provisional), None)

    @property
    def checkpoint_bytes(self) -> int:
        return self._store.size

    def spoiled_inputs(self) -> list[str]:
        """Inputs that changed after the last commit, and of which the checkpoint has no copy."""
        step = self.manifest.step
        held = {entry.name for entry in (*step.files, *step.baseline.originals)}.union(step.removed)
        touched = self._context.workspace.touched()
        return [name for name in touched if name not in held and step.baseline.present.get(name)]

    def can_restart_in_place(self) -> bool:
        context, digests = self._context, self.manifest.step.baseline.present
        copies = context.claims.copies()
        return all(
            name in copies and context.workspace.digest(copies[name]) == digests[name]
            for name in self.spoiled_inputs()
        )

    def saved_snapshot(self) -> Saved | None:
        step = self.manifest.step
        if step.state != "resumable":
            return None
        buffers = {entry.name: entry for entry in step.buffers}
        sizes = {name: entry.size for name, entry in buffers.items()}

        def pour(sinks: Mapping[str, Sink]) -> None:
            pieces = [each for name in sinks for each in pieces_of(buffers[name], sinks[name])]
            try:
                self._store.pour(pieces)
            except ConnectionError:  # the program has ended, which the driver deals with
                raise
            except OSError as error:
                raise Refusal(f"cannot restore the job: {explain(error)}. Try again") from None

        return Saved(step.meta, sizes, pour)

    @contextmanager
    def _writing(self, what: str, watch: Callable[[], None] | None = None) -> Iterator[None]:
        """`watch` is called often meanwhile, and may raise Needless."""

        def pulse() -> None:
            self._context.claims.beat()
            if self._out_of_time():
                raise TimeoutError(errno.ETIMEDOUT, "the grace time ran out")
            if watch:
                watch()

        crew = self._store.crew
        before, crew.pulse = crew.pulse, pulse
        try:
            yield
        except Needless:
            self._unstage()
        except (OSError, MemoryError) as error:
            self._unstage()
            self.report_failure(what, error if isinstance(error, OSError) else OSError("no memory"))
        finally:
            crew.pulse = before

    def report_failure(self, what: str, error: OSError) -> None:
        message = f"could not {what}: {explain(error)}. The last good checkpoint is kept"
        if message != self._last_failure:
            self._last_failure = message
            say(message)

    def _unstage(self) -> None:
        self._staged = []
        self._store.discard()

    def stage(self, snapshot: Snapshot, overlap: Overlap | None = None) -> bool:
        """With an overlap, the program is let go as soon as nothing more is needed from it."""
        self._is_current = False
        if (
            snapshot.provisional
            and self.sound
            and self._store.space.uncommitted > _MOST_STAGED_BYTES
        ):
            self.commit()  # it must be kept, and only a commit lets dead space be reclaimed
        if (snapshot.provisional or snapshot.amends) and self.sound:
            self._staged = [self.sound]
        else:
            self._unstage()
        started = time.monotonic()
        self._store.policy = pace.policy(self._context, self.history)
        with self._writing("save", overlap.pulse if overlap else None):
            old = self._staged[0].step if self._staged else self.manifest.step
            workspace, claims = self._context.workspace, self._context.claims
            if not snapshot.deferred:
                workspace.setup = {}
            workspace.claimed = claims.names()
            entries, signatures = self._put_files(snapshot, old)
            own = {entry.name for entry in entries}
            step = replace(
                old,
                state="resumable",
                progress=snapshot.progress,
                meta=snapshot.meta,
                files=entries,
                removed=sorted(self._removed(old) | claims.removed()),
                stdout_bytes=self._context.stdout_bytes() or 0,
                deferred=snapshot.deferred,
                appended=sorted(claims.appended()),
            )
            if snapshot.deferred:
                step.sources = self._sources.fingerprints(snapshot.sources, own | workspace.claimed)
                step.strays = self._sources.strays(own, snapshot.has_helpers)
                step.has_helpers = snapshot.has_helpers
            step.buffers = self._put_buffers(snapshot, old, overlap)
            self._staged.append(Staged(snapshot, step, signatures, time.monotonic() - started))
        return bool(self._staged)

    def _removed(self, old: Step) -> set[str]:
        workspace = self._context.workspace
        changed = {*old.removed, *workspace.touched(), *(entry.name for entry in old.files)}
        known = old.baseline.present.keys() & (workspace.setup or old.baseline.present)
        return set(filter(_is_gone, changed & known))

    def _put_files(self, snapshot: Snapshot, old: Step) -> tuple[list[Entry], Signatures]:
        earlier = {entry.name: entry for entry in old.files}
        known = self._staged[0].signatures if self._staged else self._signatures
        settled_before = time.time_ns() - _CLOCK_TICK_NS
        entries, signatures = [], {}
        appended = {globs.relative(name): size for name, size in snapshot.appended.items()}
        unread = [File(x, os.stat(x), earlier.get(x), size) for x, size in appended.items() if size]
        for name, status in self._context.workspace.job_files().items():
            if name in appended:
                continue
            if stat.S_ISDIR(status.st_mode):
                entries.append(Entry(name, "folder", stat.S_IMODE(status.st_mode)))
            elif stat.S_ISLNK(status.st_mode):
                entries.append(Entry(name, "link", target=os.readlink(name)))
            else:
                signature = files.signature(status)
                if name in earlier and known.get(name) == signature and self._store.may_reuse:
                    entries.append(earlier[name])
                else:
                    unread.append(File(name, status, earlier.get(name)))
                if status.st_ctime_ns < settled_before:
                    signatures[name] = signature
        self._limit_cache(sum(each.status.st_size for each in unread))
        entries += self._store.put_files(unread)
        return sorted(entries, key=lambda entry: entry.name), signatures

    def _put_buffers(self, snapshot: Snapshot, old: Step, overlap: Overlap | None) -> list[Entry]:
        context, buffers = self._context, snapshot.buffers
        size = sum(each.size for each in buffers.values())
        if overlap and not context.driver.lends_memory:
            overlap.let_go()
        sources = [
            Source(
                each.size, each.read_into, is_buffer=True, tolerance=context.lossy.tolerance(each)
            )
            for each in buffers.values()
        ]
        self._limit_cache(size)
        intake = self._store.intake(sources, (x for entry in old.buffers for x in entry.extents))
        intake.read(overlap.copy_for(size) if overlap and context.driver.lends_memory else None)
        if overlap:
            overlap.let_go()
        stored = zip(buffers, intake.finish(), strict=True)
        entries = [Entry(name, extents=extents) for name, extents in stored]
        for name, tolerance in context.lossy.rounded(buffers, entries).items():
            self.history.lossy[name] = max(self.history.lossy.get(name, 0.0), tolerance)
        return entries

    def _limit_cache(self, size: int) -> None:
        if size > _BULKY_BYTES:
            self._store.space.cache_room = self._context.headroom.room()

    def commit(self) -> bool:
        """Make the sound snapshot the newest generation. True if that records new progress."""
        staged = self.sound
        assert staged
        self._staged = [] if staged is self._staged[-1] else self._staged[-1:]
        started = time.monotonic()
        self._count_time()
        history = replace(self.history, checkpoints=self.history.checkpoints + 1)
        history.commit_seconds = max(history.commit_seconds, staged.seconds)
        manifest = Manifest([*self.manifest.steps[:-1], staged.step], history)
        core = set(staged.snapshot.core)
        is_progress = not core or _sums(staged.step, core) != _sums(self.manifest.step, core)
        history.progress_time = time.time() if is_progress else history.progress_time
        with self._writing("save"):
            self._store.commit(manifest, self._flags(staged.step))
            self.manifest, self._signatures, self._last_failure = manifest, staged.signatures, ""
            history.disk_rate = self._store.space.rate or history.disk_rate
            history.commit_seconds = staged.seconds + time.monotonic() - started
            self.has_progressed |= is_progress
            self._is_current = True
            self.on_commit()
            return is_progress
        return False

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
        with self._writing("update the checkpoint's history"):
            self._store.amend(self.manifest, self._flags(self.manifest.step))

    def record_start(self) -> None:
        """Count how the last run ended. From here on, a kill leaves no ending behind."""
        history, ending = self.history, self.history.ending
        if ending and ending.is_last:
            pass  # it left by choice, and its wait for a slot is no cost of a checkpoint
        elif ending and ending.how == "restart" and ending.slot == self._context.scheduler.slot:
            history.restart_seconds = max(time.time() - ending.time, 0.0)
            history.link_rate = pace.link_rate(self._context) or history.link_rate
        elif not ending or ending.how != "failed":
            history.evictions += 1
        if self.manifest.step.state == "resumable":
            history.resumes += 1
            history.note(time.time(), f"resumed from {self.manifest.step.progress}")
        history.ending = None
        self._amend()

    def record_ending(
        self, how: Literal["evicted", "restart", "failed"], since: float, is_last: bool = False
    ) -> None:
        """`since` is when the program last did useful work, by the wall clock."""
        self._unstage()
        self._count_time()
        is_still = self._context.driver.is_holding and self._is_current
        self._context.claims.seal(self.history.checkpoints if is_still else None)
        touched = self._context.workspace.touched()
        self.history.ending = Ending(how, since, self._context.scheduler.slot, touched, is_last)
        if how != "restart" or is_last:
            self.history.note(time.time(), "left at the time limit" if is_last else how)
        self._amend()

    def compact(self, for_upload: bool = False, watch: Callable[[], None] | None = None) -> None:
        limits = (_DEAD_SPACE_IN_UPLOAD, _MOST_UPLOADED_FALLBACK_BYTES)
        with self._writing("reclaim space in the checkpoint", watch):
            started = time.monotonic()
            self._limit_cache(self._store.size)
            if self._store.compact(*(limits if for_upload else [_DEAD_SPACE_WHILE_RUNNING])):
                self._staged = []  # their chunks were dead space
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
            workspace.claimed = self._context.claims.all_names()
            for name in workspace.job_files():
                if digest := workspace.digest(name):
                    step.outputs[name] = digest
            files.sync_all(step.outputs)
            manifest = Manifest([*self.manifest.steps[:-1], step], self.history)
            self.manifest = self._store.begin(lambda: (manifest, Flags.FINISHED))
        except OSError as error:
            # Left as it is, the checkpoint would have the next run undo the results.
            say(f"the job finished, but that could not be recorded: {explain(error)}")
            os.truncate(self._store.path, 0)
        with self._writing("tidy up"):
            self._context.claims.discard()


def _sums(step: Step, names: set[str]) -> dict[str, list[int]]:
    return {
        x.name: [each.content_key[1] for each in x.extents] for x in step.files if x.name in names
    }


def _is_gone(name: str) -> bool:
    return not os.path.lexists(name)
