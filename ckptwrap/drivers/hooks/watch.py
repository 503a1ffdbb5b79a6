"""Notices finished writes of state files, and can stop the program at that very instant.

watchdog's observers report from threads, when the program has already gone on and perhaps appended
to its outputs. So this uses watchdog's inotify calls directly: the kernel then sends SIGSTOP from
inside the program's own close() or rename().
"""

import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from ckptwrap import globs
from ckptwrap.drivers import inotify
from ckptwrap.drivers.inotify import Inotify
from ckptwrap.messages import Refusal
from ckptwrap.processes import signal_when_readable

_ARRIVED = Inotify.IN_CREATE | Inotify.IN_MOVED_TO
_GONE = Inotify.IN_DELETE | Inotify.IN_MOVED_FROM


class Event(NamedTuple):
    kind: Literal["created", "closed", "renamed", "removed", "removed folder", "lost"]
    name: str = ""
    old_name: str = ""  # of a rename from one state file's name to another's


class Watch:
    """One queue logs the events in order. Others, one per process group, are brakes."""

    def __init__(self, patterns: Sequence[str], is_state: Callable[[str], bool]) -> None:
        self._patterns = patterns
        self._is_state = is_state
        self._log = inotify.new_queue()
        self._watched: dict[int, str] = {}
        self._brakes: dict[int, int] = {}
        self.braked_groups: set[int] = set()
        self._watch_folders()

    def state_files(self) -> list[str]:
        found = globs.expand(self._patterns)
        return [name for name in found if self._is_state(name) and os.path.isfile(name)]

    def _folders(self) -> set[str]:
        folders = set(globs.expand(self._patterns))
        for pattern in self._patterns:
            while (parent := os.path.dirname(pattern)) != pattern:
                folders.update(globs.roots([parent or os.curdir]))
                pattern = parent
                if not globs.is_inside(parent) and os.path.isdir(parent):
                    break  # there is no need to watch all the way up to the root
        return set(filter(os.path.isdir, folders))

    def _watch_folders(self) -> None:
        for folder in self._folders():
            watch = inotify.add_watch(self._log, folder, Inotify.IN_CLOSE_WRITE | _ARRIVED | _GONE)
            self._watched[watch] = folder
        for link in filter(os.path.islink, self.state_files()):
            self._watched[inotify.add_watch(self._log, link, Inotify.IN_CLOSE_WRITE)] = link

    def events(self) -> Iterator[Event]:
        events = [
            (os.path.normpath(os.path.join(self._watched.get(watch, ""), leaf)), mask, cookie)
            for watch, mask, cookie, leaf in inotify.read(self._log)
        ]
        moves = [(name, mask, key) for name, mask, key in events if key and self._is_state(name)]
        sources = {key: name for name, mask, key in moves if mask & Inotify.IN_MOVED_FROM}
        targets = {key for _, mask, key in moves if mask & Inotify.IN_MOVED_TO}
        for name, mask, cookie in events:
            if mask & Inotify.IN_Q_OVERFLOW:
                yield Event("lost")
            elif mask & Inotify.IN_ISDIR:
                yield from self._folder_events(name, mask)
            elif not self._is_state(name):
                continue
            elif mask & Inotify.IN_CLOSE_WRITE:
                yield Event("closed", name)
            elif mask & Inotify.IN_MOVED_TO:
                yield Event("renamed", name, sources.get(cookie, ""))
            elif mask & Inotify.IN_CREATE and _is_link(name):
                yield Event("renamed", name)  # it appeared whole, and no close will follow
            elif mask & (Inotify.IN_CREATE | _GONE) and cookie not in targets:
                yield Event("removed" if mask & _GONE else "created", name)

    def _folder_events(self, folder: str, mask: int) -> Iterator[Event]:
        if mask & _GONE:
            yield Event("removed folder", folder)
        elif mask & _ARRIVED:
            self._watch_folders()
            yield Event("created", folder)
            inside = (name for name in self.state_files() if name.startswith(folder + os.sep))
            for name in sorted(inside):
                yield Event("renamed" if mask & Inotify.IN_MOVED_TO else "closed", name)

    def descriptors(self) -> list[int]:
        return [self._brakes[group] for group in self.braked_groups]

    def has_braked(self) -> bool:
        return bool(select.select(self.descriptors(), [], [], 0)[0])

    def arm(self, groups: Iterable[int]) -> None:
        """Brake these groups from now on. They must be stopped, so that nothing slips past."""
        self.disarm()
        for group in self._brakes.keys() - set(groups):
            os.close(self._brakes.pop(group))
        # Closes are watched file by file: the folder's would stop the program at every log line.
        masks = dict.fromkeys(self._watched.values(), int(_ARRIVED))
        masks |= dict.fromkeys(self.state_files(), Inotify.IN_CLOSE_WRITE)
        for group in groups:
            with suppress(Refusal):  # out of inotify queues: this group runs without a brake
                if group not in self._brakes:
                    self._brakes[group] = inotify.new_queue()
                for path, mask in masks.items():
                    inotify.add_watch(self._brakes[group], path, mask)
                self.braked_groups.add(group)
                signal_when_readable(self._brakes[group], signal.SIGSTOP, group)
        self.reset_brakes()

    def reset_brakes(self) -> None:
        for brake in self._brakes.values():
            for _ in inotify.read(brake):
                pass

    def disarm(self) -> None:
        while self.braked_groups:
            signal_when_readable(self._brakes[self.braked_groups.pop()], None)

    def close(self) -> None:
        for queue in (self._log, *self._brakes.values()):
            os.close(queue)


def _is_link(name: str) -> bool:
    try:
        return os.path.islink(name) or os.stat(name).st_nlink > 1
    except OSError:
        return False
