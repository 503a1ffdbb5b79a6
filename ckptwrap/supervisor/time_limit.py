"""When to save and give up the slot, so that the job outlives a cap on its run time."""

import math
import time

from ckptwrap.messages import Refusal, say
from ckptwrap.store.records import History
from ckptwrap.supervisor.context import Context

# As shares of the slot's time:
_SPARE, _MOST_RESERVED, _LEAST_WORKED = 0.15, 0.5, 0.25
_MOST_SPARE_SECONDS = 900.0


class TimeLimit:
    """A job never leaves a slot in which it has not got further: the next would fare no better."""

    def __init__(self, context: Context) -> None:
        self._scheduler = scheduler = context.scheduler
        most = context.options.max_runtime
        if most and not context.is_protected:
            say("--max-runtime is ignored, because leaving would start this job over")
        elif most and (obstacle := scheduler.obstacle_to_new_slot()):
            raise Refusal(f"with --max-runtime the job would not come back: {obstacle}")
        self._length = max(min(scheduler.slot_ends - scheduler.slot_began, most or math.inf), 0.0)
        self._is_on = context.is_protected and self._length < math.inf
        self._started = time.monotonic()  # the wall clock can jump, so it is read once
        self._ends = self._started + scheduler.slot_began + self._length - time.time()
        self._is_warned = False

    def take_warning(self) -> None:
        """The scheduler says that the end is near, whatever it said before."""
        self._is_on = self._is_warned = True

    def _has_progressed(self, history: History) -> bool:
        return history.progress_time >= self._scheduler.slot_began

    def _reserve(self, history: History) -> float:
        """Spare time to wait for the program, and twice what saving and uploading have taken."""
        measured = history.answer_seconds + history.commit_seconds + history.restart_seconds
        spare = min(self._length * _SPARE, _MOST_SPARE_SECONDS)
        return min(spare + 2 * measured, self._length * _MOST_RESERVED)

    def seconds_to_last_save(self, history: History) -> float:
        if not self._is_on:
            return math.inf
        if self._is_warned:
            return 0.0
        due = self._ends - self._reserve(history)
        if not self._has_progressed(history):
            due = max(due, self._started + self._length * _LEAST_WORKED)
        return due - time.monotonic()

    def seconds_to_last_call(self, history: History) -> float:
        """Then the job leaves with an earlier save, if the last one has not come."""
        if not self._is_on or not self._has_progressed(history):
            return math.inf
        reserve, measured = self._reserve(history), history.commit_seconds + history.restart_seconds
        return self._ends - min(reserve / 4 + measured, reserve / 2) - time.monotonic()

    def may_leave(self, history: History) -> bool:
        """If the scheduler would not bring the job back, the limit is dropped."""
        scheduler = self._scheduler
        if self._is_on and (obstacle := scheduler.obstacle_to_new_slot() or scheduler.outage()):
            say(f"the slot's time is nearly up, but the job runs on: {obstacle}")
            self._is_on = False
        return self._is_on and self._has_progressed(history)
