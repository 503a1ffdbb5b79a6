"""Which arrays may be rounded, and telling the user what came of asking."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import accumulate

from ckptwrap.drivers.base import Buffer
from ckptwrap.messages import say, some
from ckptwrap.options import Options
from ckptwrap.store.records import Entry


class Lossy:
    def __init__(self, options: Options) -> None:
        self._patterns, self._tolerance = options.lossy, options.tolerance or 0.0
        self._has_reported = False

    def tolerance(self, buffer: Buffer) -> float:
        return self._tolerance if self._matching(buffer.names, self._patterns) else 0.0

    def _matching(self, names: Iterable[str], patterns: Iterable[str]) -> list[str]:
        """A name also stands for all that it holds."""
        return [
            name
            for name in names
            if any(
                fnmatchcase(start, pattern)
                for start in accumulate(name.split("."), "{}.{}".format)
                for pattern in patterns
            )
        ]

    def rounded(self, buffers: Mapping[str, Buffer], entries: list[Entry]) -> dict[str, float]:
        """The arrays that were stored within a tolerance. The first save says which they are."""
        if not self._patterns:
            return {}
        used = [buffers[entry.name].names for entry in entries if entry.is_rounded]
        found = {self._matching(names, self._patterns)[0]: self._tolerance for names in used}
        if not self._has_reported:
            self._has_reported = True
            if found:
                say(f"stored within {self._tolerance:g}, not exactly: {some(found)}")
            known = {name for each in buffers.values() for name in each.names}
            for pattern in self._patterns:
                if not any(self._matching(names, [pattern]) for names in used):
                    say(f"--lossy {pattern} rounded nothing: {self._why_not(pattern, known)}")
        return found

    def _why_not(self, pattern: str, known: set[str]) -> str:
        if self._matching(known, [pattern]):
            return "that is small, is not float32 or float64, or is too coarse for the tolerance"
        names = f"Choose from {some(known, 10)}" if known else "The job has none so far"
        return f"no large array of a Python or MATLAB job has that name. {names}"
