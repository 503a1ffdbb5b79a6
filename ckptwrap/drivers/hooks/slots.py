"""The part that each state file plays in a save: its slot.

A slot is usually the file's name. If each save has a new number in its name, they form a series and
share one slot. Temporary files and backups have none.
"""

import re
from collections import defaultdict
from functools import lru_cache
from itertools import pairwise

_ANY_NUMBER = "\0"  # no file name can hold this
_BACKUP = re.compile(r"(?<![a-z])(old|bak|back|backup|prev|previous|last)(?![a-z])", re.IGNORECASE)
_MOST_RANKS = 64  # a longer run of consecutive numbers is taken as a series
_LEAST_SERIES = 4  # of any other stride
_MOST_IGNORED = 256


class Slots:
    def __init__(self, named: set[str], learned: dict[str, list[str]]) -> None:
        self._named = named
        self.series = set(learned.get("series", ()))
        self.ignored = dict.fromkeys(learned.get("ignored", ()))
        self.backups = set(learned.get("backups", ()))  # among the ignored; the rest are temporary
        self.names: set[str] = set()
        self._numbers: dict[str, list[int]] = defaultdict(list)  # per family, in order of writing
        self._settled: set[str] = set()  # families in which a new number must be a new save

    def of(self, name: str) -> str:
        for family, _ in _families(name):
            if family in self.series:
                return family
        return name

    def add(self, name: str) -> None:
        self.names.add(name)
        for family, number in _families(name):
            self._numbers[family].append(number)

    def is_ignored(self, name: str) -> bool:
        """A backup that is made by copying shows only in its name: state.bak, beside state."""
        stem, _, ending = name.rpartition(".")
        is_copy = _BACKUP.fullmatch(ending) and name not in self.names and name not in self._named
        if is_copy and any(stem in (each, each.rpartition(".")[0]) for each in self.names):
            self.ignored[name] = None
        return name in self.ignored

    def note_write(self, name: str) -> bool:
        """True if this changes which files share a slot."""
        slot = self.of(name)
        if name in self.names:
            is_rank = slot != name and len(self._numbers[slot]) > 1  # a series is never rewritten
            self.series -= {slot} if is_rank else set()
            return is_rank
        self.add(name)
        if slot != name or name in self._named:
            return False
        found = {family for family, _ in _families(name) if self._is_series(family)}
        self.series |= found
        return bool(found)

    def _is_series(self, family: str) -> bool:
        numbers = self._numbers[family]
        if family in self._settled:
            return len(numbers) > 1
        strides = {later - earlier for earlier, later in pairwise(numbers[-_MOST_RANKS:])}
        least = _MOST_RANKS + 1 if strides == {1} else _LEAST_SERIES
        return len(strides) == 1 and len(numbers) >= least

    def end_of_save(self) -> None:
        self._settled.update(self._numbers)

    def note_removal(self, name: str) -> bool:
        """True if it was only an older save of a series."""
        slot = self.of(name)
        self._settled.update(family for family, _ in _families(name))
        is_older = slot != name and len(self._numbers[slot]) > 1
        if is_older:
            self._forget(name)
        return is_older

    def note_rename(self, old: str, new: str) -> bool:
        """Both names are state files. True if `new` is a backup, False if `old` was temporary."""
        looks_like_backup = bool(_BACKUP.search(new)) and not _BACKUP.search(old)
        is_backup = looks_like_backup or new.startswith(old) or old in self.backups
        aside = new if is_backup else old
        if aside not in self._named:
            self._forget(aside)
            self.ignored = dict.fromkeys([*self.ignored, aside][-_MOST_IGNORED:])
            self.backups = (self.backups | {new} if is_backup else self.backups) & set(self.ignored)
        return is_backup

    def _forget(self, name: str) -> None:
        if name in self.names:
            self.names.remove(name)
            for family, number in _families(name):
                self._numbers[family].remove(number)


def shown(slot: str) -> str:
    return slot.replace(_ANY_NUMBER, "*")


@lru_cache(1 << 17)
def _families(name: str) -> list[tuple[str, int]]:
    """The name with one of its numbers left open, and that number, for each number in it."""
    return [
        (name[: found.start()] + _ANY_NUMBER + name[found.end() :], int(found[0]))
        for found in re.finditer(r"[0-9]+", name)
    ]
