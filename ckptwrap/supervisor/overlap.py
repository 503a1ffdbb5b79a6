"""Lets the program work on while its snapshot goes to the disk."""

import gc
import math
import os
import time

from ckptwrap.crew import PULSE_SECONDS
from ckptwrap.processes import ProcessTree
from ckptwrap.store.slots import Slots
from ckptwrap.supervisor.context import Context
from ckptwrap.supervisor.signals import Signals

_NEGLIGIBLE_BYTES = 8 << 20
_LEAST_WARMED_BYTES = 64 << 20
_SMALL_COPY_BYTES = 64 << 20  # for a snapshot that has changed little, where all of it cannot fit
_LEAST_GAIN = 1.5  # of fresh memory over the disk, in speed
_WARM_SECONDS = 20.0  # to wait for a snapshot, before the memory is given back


class Needless(Exception):
    """What is being written is no longer wanted."""


class Overlap:
    """Before memory runs short, the room for a copy is given up, or the program is held."""

    def __init__(self, context: Context, tree: ProcessTree, signals: Signals) -> None:
        self._context, self._tree, self._signals = context, tree, signals
        self._headroom = context.headroom
        self._slots = Slots()
        self._last_taken: int | None = None
        self._warm_until = 0.0
        self.has_let_go = self._has_paused = self._is_dear = False

    def prepare(self, disk_rate: float) -> None:
        """A snapshot is about to be asked for."""
        expected = self._headroom.job_bytes() if self._last_taken is None else self._last_taken
        if expected >= _LEAST_WARMED_BYTES and expected <= self._headroom.room():
            started = time.monotonic()
            for _ in self._slots.warm(expected):
                # With no CPU to spare, the job pays for this. On a virtual machine that can be
                # more than the disk would cost it.
                seconds = time.monotonic() - started - PULSE_SECONDS
                is_slow = self._slots.ready < seconds * disk_rate * _LEAST_GAIN
                self._is_dear = is_slow and len(os.sched_getaffinity(0)) == 1
                if self._is_dear or self._signals.eviction or self._headroom.is_tight():
                    break
            self._warm_until = time.monotonic() + _WARM_SECONDS

    def watch(self) -> float:
        """While waiting for that snapshot. Returns the seconds until it must be called again."""
        if self._slots.ready and (
            time.monotonic() > self._warm_until
            or self._signals.eviction
            or self._headroom.is_tight()
        ):
            self._slots.drop_spare()
        return PULSE_SECONDS if self._slots.ready else math.inf

    def copy_for(self, size: int) -> Slots:
        self._slots.allow(size)
        if size > _NEGLIGIBLE_BYTES:
            room = self._headroom.room() + self._slots.ready
            if self._is_dear:
                self._slots.capacity = self._slots.ready
            elif room < self._slots.capacity:
                self._slots.capacity = min(room, _SMALL_COPY_BYTES)
        return self._slots

    def let_go(self) -> None:
        if not self.has_let_go and not self._signals.eviction:
            self.has_let_go = True
            self._context.driver.release()
            self._slots.drop_spare()

    def pulse(self) -> None:
        if not self.has_let_go:
            return
        if self._tree.poll() == 0 and not self._signals.eviction:
            raise Needless
        if self._slots.taken > _NEGLIGIBLE_BYTES and not self._has_paused:
            self._has_paused = self._headroom.is_tight()
            if self._has_paused:
                self._tree.freeze()

    def end(self) -> None:
        """The snapshot is written, or given up."""
        taken, self._slots = self._slots.taken, Slots()
        self._last_taken, self._is_dear = None if self._is_dear else taken, False
        if taken > _NEGLIGIBLE_BYTES:
            gc.collect()  # an error's traceback may still hold the copy
        if self._has_paused:
            self._has_paused = False
            self._tree.thaw()
