"""Which arrays may be rounded, and telling the user what came of asking."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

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

    def _matching(self, names: Iterable[tuple[str, int]], patterns: Iterable[str]) -> list[str]:
        return [name for name, least in names if any(_covers(x, name, least) for x in patterns)]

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

    def _why_not(self, pattern: str, known: set[tuple[str, int]]) -> str:
        if self._matching(known, [pattern]):
            return "that is small, is not float32 or float64, or is too coarse for the tolerance"
        plain = {name for name, _ in known if ":" not in name}
        names = f"Choose from {some(plain, 10)}" if plain else "The job has none so far"
        return f"no large, whole float array of a Python or MATLAB job has that name. {names}"


def _covers(pattern: str, name: str, least: int) -> bool:
    """Part by part. A name also stands for all that it holds, but a scope does not."""
    wanted, parts = pattern.split("."), name.split(".")
    fits = least <= len(wanted) <= len(parts) and (":" in wanted[0]) == (":" in parts[0])
    return fits and all(map(fnmatchcase, parts, wanted))
