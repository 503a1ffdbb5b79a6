"""Tells from the order of writes when the state files form a matching set.

A round is one save: the program writes a file for each slot, once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from ckptwrap import globs
from ckptwrap.drivers.hooks.slots import Slots, shown

_LEAST_QUIET_SECONDS = 1.0
_MOST_HISTORY = 10_000
_ROUNDS_TO_WAIT = 2  # for a file that was written at most once, before it counts as static
_ROUNDS_TO_WAIT_IF_NAMED = 8


class Rounds:
    def __init__(
        self, patterns: Sequence[str], existing: Iterable[str], learned: dict[str, list[str]]
    ) -> None:
        self._named = set(filter(globs.is_literal, patterns))  # always part of the set
        self._only_named = len(self._named) == len(set(patterns))
        self.slots = Slots(self._named, learned)
        self._members_known = bool(learned)
        self._static = set(learned.get("static", ()))  # they match a pattern, but never change
        self._writes = Counter(dict.fromkeys(learned.get("recurring", ()), 2))
        self._missed: Counter[str] = Counter()
        self._pending: set[str] = set()  # written so far in this round
        self._members: set[str] = set()
        self._known_absent: set[str] | None = None
        self._is_excusable = False
        self._history: list[str] = []
        self._whole = False
        self._corroborated = False
        self._in_step = True
        self._last_slot = self._closing_slot = ""
        self._last_write = self._longest_pause = 0.0
        for name in set(existing) - self.slots.ignored.keys():
            self._drop_named_folders(name)
            self.slots.add(name)
        self.slots.end_of_save()
        self._regroup()

    def learned(self) -> dict[str, list[str]]:
        return {
            "series": sorted(self.slots.series),
            "ignored": list(self.slots.ignored),
            "backups": sorted(self.slots.backups),
            "static": sorted(self._static),
            "recurring": sorted(slot for slot, count in self._writes.items() if count > 1),
        }

    def _drop_named_folders(self, name: str) -> None:
        if folders := {each for each in self._named - {name} if globs.matches(name, [each])}:
            self._named -= folders
            self._only_named, self._known_absent = False, None

    def _regroup(self) -> None:
        self._members = set(map(self.slots.of, self.slots.names))
        self._pending = set(map(self.slots.of, self._pending)) & self._members
        self._known_absent = None
        written, self._writes = self._writes, Counter()
        for slot, count in written.items():
            if slot not in self.slots.ignored:
                self._writes[self.slots.of(slot)] += count

    def _replay(self) -> None:
        """Count the rounds again from the launch, which was the start of one."""
        if len(self._history) < _MOST_HISTORY:
            self._pending, self._whole, self._known_absent = set(), False, None
            for slot in filter(self._members.__contains__, map(self.slots.of, self._history)):
                if slot in self._pending:
                    self._pending.clear()
                self._pending.add(slot)

    @property
    def needs_corroboration(self) -> bool:
        """Whether a round might be the end of one save and the start of the next."""
        return not self._only_named and not self._corroborated and len(self._members) > 1

    def fits(self, written: dict[str, int], worked: int) -> bool:
        """Check the round against the times of each slot and of the latest output.

        Work just before a round shows that rounds begin where saves do. Until that has been seen,
        work inside a round speaks against it.
        """
        if not self.needs_corroboration:
            return True
        ours = [written[slot] for slot in self._pending if slot in written]
        earlier = [time for slot, time in written.items() if slot not in self._pending]
        if len(ours) == 1 and earlier and self._members_known:
            self._corroborated = max(earlier) < worked <= ours[0]
        # Files that are written within one tick of the clock have equal times.
        return len(ours) < 2 or worked < min(ours) + (not self._members_known)

    def wrote(self, name: str, now: float) -> None:
        if self.slots.is_ignored(name):
            return
        self._drop_named_folders(name)
        if self.slots.note_write(name):
            self._regroup()
            self._replay()
            self._corroborated = False
        if len(self._history) < _MOST_HISTORY:
            self._history.append(name)
        slot = self.slots.of(name)
        is_newcomer = slot in self._static or slot not in self._members
        self._members.add(slot)
        self._static.discard(slot)
        self._writes[slot] += 1
        del self._missed[slot]
        self._members_known = not is_newcomer and (self._members_known or self._writes[slot] > 1)
        if not is_newcomer:  # a newcomer is taken as a late part of the round before
            self._turn_over(slot)
        if self._pending:
            self._longest_pause = max(self._longest_pause, now - self._last_write)
        self._pending.add(slot)
        self._absent().discard(slot)
        if not self._in_step and slot == self._closing_slot:
            self._in_step, self._pending, self._known_absent = True, set(self._members), None
        self._last_slot, self._last_write = slot, now
        self._review()

    def _turn_over(self, slot: str) -> None:
        """The program has come to a slot that it had dealt with, if a new round has begun."""
        if self._whole:
            self.slots.end_of_save()
        elif slot in self._pending:
            self._missed.update(self._absent())
            self._retire(filter(self._is_long_absent, self._absent()))
        else:
            return
        self._pending.clear()
        self._whole, self._known_absent = False, None

    def _is_long_absent(self, slot: str) -> bool:
        patience = _ROUNDS_TO_WAIT_IF_NAMED if slot in self._named else _ROUNDS_TO_WAIT
        return self._missed[slot] >= patience

    def removed(self, name: str) -> None:
        """The file is expected back, unless it was an older save of a series."""
        if name in self.slots.names and not self.slots.note_removal(name):
            self._turn_over(self.slots.of(name))

    def renamed(self, old: str, new: str, now: float) -> None:
        is_backup = self.slots.note_rename(old, new)
        self._regroup()
        if is_backup:
            self.removed(old)
        else:
            self.wrote(new, now)

    def lost_events(self) -> None:
        """Wait for the file that has ended rounds before."""
        self._in_step = len(self._members) <= 1
        self._whole = False

    def _absent(self) -> set[str]:
        if self._known_absent is None:  # it is asked at each write, and a save may have thousands
            self._known_absent = (self._members | self._named) - self._static - self._pending
            self._is_excusable = False
        return self._known_absent

    def _may_be_static(self, slot: str) -> bool:
        return slot in self._members and self._writes[slot] < 2

    def _retire(self, slots: Iterable[str]) -> None:
        self._static.update(list(filter(self._may_be_static, slots)))
        self._known_absent = None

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
        if not self._is_excusable:  # once it is, fewer absences cannot change that
            self._is_excusable = absent.isdisjoint(self._named) and all(
                map(self._may_be_static, absent)
            )
        return self._in_step and bool(self._pending) and self._is_excusable

    @property
    def quiet_seconds(self) -> float:
        """A pause this long means that a round is over."""
        return max(_LEAST_QUIET_SECONDS, 2 * self._longest_pause)

    def confirm_over(self) -> None:
        self._retire(self._absent())
        self.slots.end_of_save()
        self._review()

    def awaited(self) -> set[str]:
        return set(map(shown, self._absent()))
