"""The life of one run, as a state machine."""

import enum
import fcntl
import math
import os
import random
import shutil
import stat
import termios
import time
from contextlib import closing, suppress

from ckptwrap import schedulers
from ckptwrap.drivers.base import Exit, Running, Snapshot, Verdict
from ckptwrap.messages import NOT_FOUND, NOTHING_SAVED, SAVED, Refusal, say
from ckptwrap.options import Options
from ckptwrap.processes import ProcessTree
from ckptwrap.store.writer import Writer
from ckptwrap.supervisor.context import Context, checkpoint_path
from ckptwrap.supervisor.deadline import Deadline
from ckptwrap.supervisor.identity import is_regular_file
from ckptwrap.supervisor.recovery import Recovery
from ckptwrap.supervisor.saver import Saver
from ckptwrap.supervisor.signals import Signals
from ckptwrap.supervisor.timer import auto_interval
from ckptwrap.supervisor.workspace import remove

_IMMINENT_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 5.0  # before a late save is reported
_BULKY_BYTES = 16 << 20
_LOADER_SECONDS = 2.0  # a failure this early may come from the loader


class State(enum.Enum):
    STARTING = enum.auto()
    WORKING = enum.auto()
    SAVING = enum.auto()  # a save is requested, and the program works on until it comes
    LINGERING = enum.auto()  # it is committed, and the program may be about to exit by itself
    ENDED = enum.auto()  # the program has exited
    LEAVING = enum.auto()  # ckptwrap will exit with the work unfinished


_NEXT_STATES = {
    State.STARTING: {State.WORKING, State.LEAVING},
    State.WORKING: {State.SAVING, State.ENDED},
    State.SAVING: {State.WORKING, State.LINGERING, State.LEAVING, State.ENDED},
    State.LINGERING: {State.WORKING, State.LEAVING, State.ENDED},
    State.ENDED: {State.STARTING, State.LEAVING},
    State.LEAVING: set(),
}


def run(argv: list[str], options: Options, environment: dict[str, str], signals: Signals) -> int:
    """Run, checkpoint and resume a program. Returns the exit status."""
    scheduler = schedulers.detect()
    signals.treat_as_eviction(scheduler.eviction_signal)
    status = None
    try:
        context = Context(argv, options, scheduler, environment)
        deadline = Deadline(context, signals)
        with closing(Writer(context.checkpoint, deadline.is_past)) as store:
            status = Supervisor(context, store, signals, deadline).run()
        return status
    finally:
        checkpoint = checkpoint_path(argv, options, scheduler)
        if checkpoint in scheduler.outputs and not os.path.exists(checkpoint):
            with suppress(OSError):  # or the job would be held for that, and not for the real cause
                os.close(os.open(checkpoint, os.O_CREAT, 0o600))
        if status == SAVED or (signals.eviction and status != 0):
            scheduler.add_stand_ins()


class Supervisor:
    def __init__(
        self, context: Context, store: Writer, signals: Signals, deadline: Deadline
    ) -> None:
        self._context = context
        self._driver = context.driver
        self._store = store
        self._signals = signals
        self._deadline = deadline
        self._recovery = Recovery(context, store)
        self._state = State.STARTING
        self._hold_off = 0.0  # no timed request for this long after a launch
        self._chance = random.Random()
        self._compaction_due = False

    def _enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self._state], f"{self._state} cannot become {state}"
        self._state, self._entered = state, time.monotonic()

    def run(self) -> int:
        stdin_offset = os.lseek(0, 0, os.SEEK_CUR) if is_regular_file(0) else None
        is_fed = _is_fed_by_pipe()
        while (status := self._attempt()) is None:
            if is_fed or _is_fed_by_pipe():
                say("the program must start again, but its input came through a pipe")
                self._enter(State.LEAVING)
                return self._leave()
            if stdin_offset is not None:
                os.lseek(0, stdin_offset, os.SEEK_SET)
            self._enter(State.STARTING)
        return status

    def _attempt(self) -> int | None:
        """One launch of the program. None means that another must follow."""
        context = self._context
        manifest = self._recovery.recover()
        if manifest.step.state == "finished":
            say("this job has finished before, and its results are in place")
            context.scheduler.mark_for_transfer([*manifest.step.outputs, context.checkpoint])
            return 0
        context.workspace.watch_from(manifest.step, context.inputs)
        self._saver = Saver(context, self._store, manifest)
        if not self._recovery.is_new_job:
            self._saver.record_start()
        self._commits_at_launch = manifest.history.checkpoints
        self._stopped_at = time.time()
        if self._signals.eviction:
            self._enter(State.LEAVING)
            return self._leave()

        self._announce()
        shutil.rmtree(context.scratch, ignore_errors=True)
        try:
            status = self._launch()
        except (Refusal, OSError):
            self._saver.record_ending("failed", time.time())
            raise
        finally:
            shutil.rmtree(context.scratch, ignore_errors=True)
        if self._state is State.LEAVING:
            return self._leave()
        return status

    def _announce(self) -> None:
        step, driver = self._saver.manifest.step, self._driver
        if step.state == "resumable":
            say(f"resuming from {step.progress}")
        elif driver.unprotected_reason:
            say(f"running unprotected, so an eviction starts it over: {driver.unprotected_reason}")
        else:
            say(f"protected by the {driver.name} driver ({driver.fidelity}), in {self._store.path}")

    def _launch(self) -> int | None:
        context, driver = self._context, self._driver
        launch = driver.prepare(self._saver.saved_snapshot())
        with closing(driver):
            tree = context.program.start(launch)
            self._launched = time.monotonic()
            try:
                driver.attach(Running(tree, context.workspace.signatures, self._deadline.is_near))
                self._back_to_work(at_least=self._hold_off)
                tree.thaw()
                status = self._supervise(tree)
                if tree.main.error:
                    context.program.refuse(tree.main.error)
                return None if status is None else self._conclude(tree, status)
            finally:
                tree.kill()

    def _back_to_work(self, at_least: float = 0.0) -> None:
        self._enter(State.WORKING)
        self._driver.withdraw_request()
        self._complained = False
        every = self._context.options.every or auto_interval(self._saver.history, self._chance)
        self._interval = max(every, at_least) if self._context.is_protected else math.inf

    def _supervise(self, tree: ProcessTree) -> int | None:
        """Returns the program's status when it ends, or None when it is time to leave."""
        signals, driver = self._signals, self._driver
        self._maybe_signalled: bool | None = None
        while True:
            if signals.eviction and self._maybe_signalled is None:
                self._begin_eviction(tree, signals.eviction)
            if (status := tree.poll()) is not None:
                self._enter(State.ENDED)
                return status
            tree.note_handlers()
            while signals.to_pass_on:
                tree.send(signals.to_pass_on.pop(0))
            if self._state is State.WORKING and self._time_in_state() >= self._interval:
                self._enter(State.SAVING)
                driver.request_save(None)
            self._collect(tree)
            if self._state is State.LEAVING:
                return None
            driver.release()
            if self._state is State.WORKING and not self._saver.staged:
                self._compact_if_due()
            descriptors, seconds = driver.wake_on()
            signals.wait(min(seconds, self._time_to_next_duty()), descriptors)

    def _time_in_state(self) -> float:
        return time.monotonic() - self._entered

    def _begin_eviction(self, tree: ProcessTree, number: int) -> None:
        self._maybe_signalled = tree.may_catch(number)
        self._deadline.plan(self._saver.history, self._store.size)
        if self._state is State.WORKING:
            self._enter(State.SAVING)
        if self._state is State.SAVING:
            self._driver.request_save(number)

    def _time_to_next_duty(self) -> float:
        if self._state is State.WORKING:
            return self._interval - self._time_in_state()
        if self._state is State.LINGERING:
            return min(self._linger - self._time_in_state(), self._deadline.seconds_to_wait())
        return min(0.25 if self._signals.eviction else 1.0, self._deadline.seconds_to_wait())

    def _collect(self, tree: ProcessTree) -> None:
        """Take what the driver has to offer, and move to the state that follows from it."""
        saver = self._saver
        try:
            snapshot = self._driver.poll()
        except OSError as error:
            saver.report_failure("save", error)
            snapshot = None
        if self._state is State.WORKING and snapshot:
            saver.stage(snapshot)
        elif self._state is State.SAVING:
            self._pursue_save(snapshot)
        if self._state is State.SAVING:
            self._keep_waiting()
        elif self._state is State.LINGERING and (
            self._time_in_state() >= self._linger or self._deadline.is_near()
        ):
            self._leave_if_possible(tree)

    def _pursue_save(self, snapshot: Snapshot | None) -> None:
        saver = self._saver
        if snapshot and snapshot.provisional:
            self._commit_if_sound()  # staging would overwrite it with one that may not hold
            if self._state is not State.SAVING:
                return
        if snapshot and not saver.stage(snapshot) and snapshot.answers:
            self._after_save(None)
        elif saver.staged and (
            saver.staged.snapshot.answers
            or self._signals.eviction
            or self._driver.next_save_in() > _IMMINENT_SECONDS
        ):
            self._commit_if_sound()

    def _commit_if_sound(self) -> None:
        staged = self._saver.staged
        if staged and not staged.snapshot.provisional:
            self._stopped_at = time.time()
            committed = self._saver.commit()
            self._compaction_due = True
            if staged.snapshot.answers:
                self._after_save(staged.snapshot if committed else None)

    def _after_save(self, committed: Snapshot | None) -> None:
        if self._signals.eviction or (committed and self._context.transport.on_request):
            self._linger = committed.linger if committed else 0.0
            self._enter(State.LINGERING)
        else:
            self._back_to_work()

    def _leave_if_possible(self, tree: ProcessTree) -> None:
        tree.pause()
        if not self._signals.eviction and self._spoiled_inputs():
            self._back_to_work()  # a restart here could not undo that; the next save will hold it
            tree.thaw()
        else:
            self._enter(State.LEAVING)

    def _keep_waiting(self) -> None:
        if self._maybe_signalled is not None:  # the eviction has been passed on to the driver
            gives_up = self._driver.next_save_in() >= self._deadline.seconds_to_wait()
            is_late = gives_up
        else:
            gives_up = False
            is_late = self._time_in_state() > max(self._interval, _LEAST_PATIENCE_SECONDS)
        if is_late and not self._complained and (obstacle := self._driver.obstacle()):
            self._complained = True
            say(f"no new checkpoint: {obstacle}")
        if gives_up:
            self._enter(State.LEAVING)

    def _compact_if_due(self) -> None:
        if self._compaction_due:
            self._compaction_due = False
            self._saver.compact()

    def _conclude(self, tree: ProcessTree, status: int) -> int | None:
        saver, signals = self._saver, self._signals
        duration = time.monotonic() - self._launched
        if not signals.eviction:
            # A signal for the whole job can reach the program a moment before it reaches us.
            signals.wait(0)
            signals.wait(min(duration / 10, 0.1))
        evicting = signals.eviction is not None
        maybe_signalled = evicting and self._maybe_signalled is not False
        verdict, snapshot = self._driver.conclude(Exit(status, evicting, maybe_signalled))
        if verdict is Verdict.FINISHED:
            tree.kill()
            saver.record_finish()
            self._mark_for_transfer()
            return 0

        if snapshot and not snapshot.provisional:
            saver.stage(snapshot)
        if saver.staged and not saver.staged.snapshot.provisional:
            saver.commit()
        tree.kill()
        self._stopped_at = time.time()
        progressed = saver.history.checkpoints > self._commits_at_launch
        if verdict is Verdict.FAILED:
            if status in (1, NOT_FOUND) and duration < _LOADER_SECONDS:
                self._context.program.diagnose()
            self._driver.show_failure()
            saver.record_ending("restart" if status == SAVED else "failed", self._stopped_at)
            self._mark_for_transfer()
            return status if status >= 0 else 128 - status
        if signals.eviction or (progressed and self._context.transport.on_request):
            self._enter(State.LEAVING)
        else:
            # If the request only spoiled an exit that was the real end, the next launch reaches it.
            self._hold_off = 0.0 if progressed else 2 * duration
            saver.record_ending("restart", self._stopped_at)
        return None

    def _spoiled_inputs(self) -> list[str]:
        """Inputs that changed after the last commit, and of which the checkpoint has no copy."""
        step = self._saver.manifest.step
        held = {entry.name for entry in (*step.files, *step.baseline.originals)}.union(step.removed)
        touched = self._context.workspace.touched()
        return [name for name in touched if name not in held and step.baseline.present.get(name)]

    def _leave(self) -> int:
        context, saver = self._context, self._saver
        evicted = self._signals.eviction is not None
        step = saver.manifest.step
        spoiled = self._spoiled_inputs()
        saver.record_ending(
            "evicted" if evicted else "restart", self._stopped_at - self._driver.startup_seconds
        )
        if evicted and context.transport.outputs_travel_alone:
            self._recovery.undo_everything(step)
        elif evicted:
            for name in context.scheduler.inputs.intersection(spoiled):
                remove(name)  # so that the original is sent again, and not this copy
            if context.transport.on_eviction and context.scheduler.private:
                for name, status in context.workspace.job_files().items():
                    if status.st_size > _BULKY_BYTES and name not in step.baseline.present:
                        remove(name)  # or it would be uploaded twice: the checkpoint restores it
        if context.transport.on_request or context.transport.on_eviction:
            saver.compact(for_upload=True)
        context.scheduler.mark_for_transfer([context.checkpoint])
        if step.state != "resumable":
            say("told to leave with nothing saved yet; the job will start over")
            return NOTHING_SAVED
        if evicted:
            say(f"saved {step.progress}; run the same command to resume")
        return SAVED

    def _mark_for_transfer(self) -> None:
        context = self._context
        if context.scheduler.private:
            names = [*context.workspace.job_files(), context.checkpoint]
            context.scheduler.mark_for_transfer(names)


def _is_fed_by_pipe() -> bool:
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(0).st_mode):
            return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False
