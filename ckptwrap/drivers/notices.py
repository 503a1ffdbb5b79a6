"""Tells the user what stands in the way of a snapshot: once, and only if it does not pass."""

import time

from ckptwrap.messages import say

_PATIENCE_SECONDS = 2.0
_MOST_NOTICES = 5  # one obstacle can have many wordings, as the script moves from line to line


class Notices:
    def __init__(self) -> None:
        self._obstacle, self._since = "", 0.0
        self._said: set[str] = set()

    @property
    def has_obstacle(self) -> bool:
        return bool(self._obstacle)

    def block(self, obstacle: str) -> None:
        if not self._obstacle:
            self._obstacle, self._since = obstacle, time.monotonic()

    def clear(self) -> None:
        self._obstacle = ""

    def tell(self, if_lasting: bool = False) -> None:
        if if_lasting and time.monotonic() < self._since + _PATIENCE_SECONDS:
            return
        if self._obstacle not in ("", *self._said) and len(self._said) < _MOST_NOTICES:
            self._said.add(self._obstacle)
            say(f"no snapshot for now: {self._obstacle}")
