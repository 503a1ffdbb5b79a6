"""Tells from the order of writes when the state files form a matching set.

A round is one save: the program writes each of its state files once.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from ckptwrap import globs

_LEAST_QUIET_SECONDS = 1.0


class Rounds:
    """Files are tracked by slot: a file's name, or a pattern if each save has a new number."""

    def __init__(
        self, patterns: Sequence[str], existing: Iterable[str], learned: dict[str, list[str]]
    ) -> None:
        self._named = set(filter(globs.is_literal, patterns))  # always part of the set
        self._only_named = len(self._named) == len(set(patterns))
        self._members_known = bool(learned)
        self._series = set(learned.get("series", ()))
        self._dormant = set(learned.get("dormant", ()))  # they match a pattern but never change
        self._writes = Counter(dict.fromkeys(learned.get("recurring", ()), 2))
        self._numbers: dict[str, list[int]] = defaultdict(list)  # per pattern, in order of writing
        self._settled_patterns: set[str] = set()  # those with a file from a finished round
        self._names: set[str] = set()
        self._members: Counter[str] = Counter()  # slot: how many files it has
        for name in existing:
            self._add(name)
        self._settled_patterns.update(self._numbers)
        self._pending: set[str] = set()  # written so far in this round
        self._whole = False
        self._missed: Counter[str] = Counter()
        self._last_slot = self._closing_slot = ""
        self._in_step = True
        self._last_write = self._longest_pause = 0.0

    def learned(self) -> dict[str, list[str]]:
        return {
            "series": sorted(self._series),
            "dormant": sorted(self._dormant),
            "recurring": sorted(slot for slot, count in self._writes.items() if count > 1),
        }

    def slot(self, name: str) -> str:
        return next((pattern for pattern, _ in _patterns(name) if pattern in self._series), name)

    def _add(self, name: str) -> None:
        self._names.add(name)
        if folders := {each for each in self._named - {name} if globs.matches(name, [each])}:
            self._named -= folders
            self._only_named = False
        self._members[self.slot(name)] += 1
        for pattern, number in _patterns(name):
            self._numbers[pattern].append(number)

    def _regroup(self, series: set[str]) -> None:
        written, self._series = list(self._writes.items()), series
        self._members = Counter(map(self.slot, self._names))
        self._pending = {self.slot(each) for each in self._pending} & self._members.keys()
        self._writes = Counter()
        for slot, count in written:
            self._writes[self.slot(slot)] += count

    def wrote(self, name: str, now: float) -> None:
        is_new = name not in self._names
        if is_new:
            self._add(name)
            found = {pattern for pattern, _ in _patterns(name) if self._is_series(pattern)}
            if found and self.slot(name) == name and name not in self._named:
                self._regroup(self._series | found)
        elif self.slot(name) != name and self._members[self.slot(name)] > 1:
            self._regroup(self._series - {self.slot(name)})  # rewritten, so numbered by rank
        slot = self.slot(name)
        self._writes[slot] += 1
        self._members_known |= self._writes[slot] > 1

        unexpected = slot in self._dormant or (is_new and slot == name)
        self._dormant.discard(slot)
        if slot in self._pending:
            self._missed.update(self._absent())
            self._retire(each for each in self._absent() if self._missed[each] >= 2)
            self._pending.clear()
        elif self._whole and not unexpected:
            self._settled_patterns.update(self._numbers)
            self._pending.clear()
        elif self._pending:
            self._longest_pause = max(self._longest_pause, now - self._last_write)
        self._pending.add(slot)
        if not self._in_step and slot == self._closing_slot:
            self._in_step, self._pending = True, set(self._members)
        self._last_slot, self._last_write = slot, now
        self._review()

    def _is_series(self, pattern: str) -> bool:
        """Whether numbered files are successive saves, rather than the parts of one save."""
        numbers = self._numbers[pattern]
        if len(numbers) < 2 or pattern in self._series:
            return False
        if pattern in self._settled_patterns:
            return True
        strides = {later - earlier for earlier, later in pairwise(numbers[-65:])}
        return len(strides) == 1 and len(numbers) >= (65 if strides == {1} else 4)

    def removed_folder(self, folder: str) -> None:
        for name in [name for name in self._names if name.startswith(folder + os.sep)]:
            self.removed(name)

    def removed(self, name: str) -> None:
        if name not in self._names:
            return
        # A program that deletes an older numbered file is keeping its last few saves.
        found = {pattern for pattern, _ in _patterns(name) if len(self._numbers[pattern]) > 1}
        slot = self.slot(name)
        self._names.remove(name)
        self._members -= Counter([slot])
        for pattern, number in _patterns(name):
            self._numbers[pattern].remove(number)
        if found and slot == name and name not in self._named:
            self._members_known = True
            self._regroup(self._series | found)
        elif slot not in self._members and self._writes[slot] < 2:
            self._writes.pop(slot, None)
        if slot not in self._members:
            self._pending.discard(slot)
        self._review()

    def lost_events(self) -> None:
        """Wait for the file that has ended rounds before."""
        self._in_step = len(self._members) <= 1
        self._whole = False

    def _absent(self) -> set[str]:
        return (self._members.keys() | self._named) - self._dormant - self._pending

    def _may_be_dormant(self, slot: str) -> bool:
        return slot in self._members and self._writes[slot] < 2

    def _retire(self, slots: Iterable[str]) -> None:
        self._dormant.update([slot for slot in slots if self._may_be_dormant(slot)])

    def _review(self) -> None:
        self._whole = self._in_step and bool(self._pending) and not self._absent()
        if self._whole:
            self._closing_slot = self._last_slot

    @property
    def is_whole(self) -> bool:
        return self._whole and (self._members_known or self._only_named)

    @property
    def is_whole_if_over(self) -> bool:
        """True if the set matches, provided that the program is not about to write more of it."""
        absent = self._absent()
        excusable = absent.isdisjoint(self._named) and all(map(self._may_be_dormant, absent))
        return self._in_step and bool(self._pending) and excusable

    @property
    def quiet_seconds(self) -> float:
        """A pause this long means that a round is over."""
        return max(_LEAST_QUIET_SECONDS, 2 * self._longest_pause)

    def confirm_over(self) -> None:
        self._retire(self._absent())
        self._settled_patterns.update(self._numbers)
        self._review()

    def awaited(self) -> set[str]:
        return {slot.replace("\0", "*") for slot in self._absent()}


def _patterns(name: str) -> Iterator[tuple[str, int]]:
    """The name with one of its numbers left open, and that number, for each number in it."""
    for found in re.finditer(r"[0-9]+", name):
        yield f"{name[: found.start()]}\0{name[found.end() :]}", int(found[0])
