"""Decides whether the state files, as they stand, are a whole save that matches the outputs."""

import math
import os
import subprocess
import time
from collections import deque
from contextlib import suppress
from typing import Any

from msgspec import Struct

from ckptwrap import globs
from ckptwrap.drivers.base import Job, Running
from ckptwrap.drivers.hooks.rounds import Rounds
from ckptwrap.drivers.hooks.watch import Watch
from ckptwrap.files import Signature
from ckptwrap.messages import say, some

_MTIME = 2  # in a Signature


class Save(Struct):
    """A save that passed, with what was true at that moment."""

    state: dict[str, Signature]
    others: dict[str, Signature]
    open_files: set[str]
    maybe_partial_set: bool  # the program may yet add files to it
    maybe_cut_short: bool  # a program that is aborting closes its files too
    is_first: bool


class Saves:
    """The saves of one launch."""

    def __init__(self, job: Job, learned: dict[str, Any]) -> None:
        self._job = job
        self.watch = Watch(job.options.state, self._is_state)
        existing = self.watch.state_files()
        self.rounds = Rounds(job.options.state, existing, learned)
        self._sizes = {name: os.path.getsize(name) for name in existing}
        self._in_place: set[str] = set()  # written since the last look, other than by a rename
        self._periods: deque[float] = deque(maxlen=4)
        self._braked = False
        self.unjudged = False
        self.stale_watches = False
        self.last_time = time.monotonic()
        self.obstacle = "" if existing else "the program has written no file that --state names"

    def _is_state(self, name: str) -> bool:
        options = self._job.options
        return (
            globs.matches(name, options.state)
            and not globs.matches_anywhere(name, options.exclude)
            and not self._job.is_reserved(name)
        )

    @property
    def period(self) -> float | None:
        return max(self._periods, default=None)

    def follow(self) -> bool:
        """Take in what has happened to the state files. True if one was written."""
        now = time.monotonic()
        written = saved = False
        for kind, name in self.watch.events():
            self.stale_watches |= kind != "closed"
            if kind in ("closed", "renamed"):
                self.rounds.wrote(name, now)
                (self._in_place.add if kind == "closed" else self._in_place.discard)(name)
                written = True
                saved |= self.rounds.is_whole_if_over
            elif kind == "removed":
                self.rounds.removed(name)
            elif kind == "removed folder":
                self.rounds.removed_folder(name)
            elif kind == "lost":
                self.rounds.lost_events()
        if written:
            self.unjudged, self._braked = True, bool(self.watch.braked_groups)
        if saved:
            self._periods.append(now - self.last_time)
            self.last_time = now
        return written

    def being_written(self, running: Running) -> bool:
        state = map(os.path.realpath, self.watch.state_files())
        return not running.tree.files_being_written().isdisjoint(state)

    def split(self, running: Running) -> tuple[dict[str, Signature], dict[str, Signature]]:
        """The job's files now: the state, and the others."""
        others = running.job_files()
        state = {name: others.pop(name) for name in list(others) if self._is_state(name)}
        return state, others

    def judge(self, running: Running, at_rest: bool = False) -> Save | None:
        """Freeze the program and look. `at_rest` says that it has ended in good order."""
        healthy = self.rounds.is_whole_if_over and running.tree.freeze()
        self.follow()
        self.unjudged = False
        if not self.rounds.is_whole_if_over:
            self.obstacle = f"the state is not complete without {some(self.rounds.awaited())}"
            return None
        in_place, self._in_place = self._in_place, set()
        state, others = self.split(running)
        if not healthy or not state:
            return None
        open_paths = running.tree.files_being_written()
        open_files = set(map(globs.relative, open_paths))
        if not open_paths.isdisjoint(map(os.path.realpath, state)):
            self.obstacle = "the program must close its state files after each save"
            return None
        caught_in_the_act = self._braked and running.tree.groups <= self.watch.braked_groups
        saved_at = max(each[_MTIME] for each in state.values())
        ahead = [name for name, each in others.items() if each[_MTIME] >= saved_at]
        if ahead and not caught_in_the_act and not at_rest:
            return None
        if not self._validate(running):
            self.obstacle = "--validate did not accept the state"
            return None

        before = {self.rounds.slot(name): size for name, size in self._sizes.items()}
        sizes = {name: each[1] for name, each in sorted(state.items(), key=lambda x: x[1][_MTIME])}
        shrunk = any(sizes.get(n, math.inf) < before.get(self.rounds.slot(n), 0) for n in in_place)
        self._sizes, self.obstacle = sizes, ""
        is_first = bool(in_place) and not before
        return Save(state, others, open_files, not self.rounds.is_whole, shrunk, is_first)

    def _validate(self, running: Running) -> bool:
        if not self._job.options.validate:
            return True
        helper = running.tree.start_helper(self._job.options.validate)
        while helper.returncode is None and not running.out_of_time():
            with suppress(subprocess.TimeoutExpired):
                helper.wait(0.1)
        running.tree.end_helper(helper)
        if helper.returncode and not self.obstacle.startswith("--validate"):
            say(f"--validate exited with status {helper.returncode}, so that save is not taken")
        return helper.returncode == 0
