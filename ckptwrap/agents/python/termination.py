"""Some schedulers send SIGTERM to every process. At an eviction the script must not see it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ckptwrap.agents.python.tracking import Tracker

_SECONDS_TO_LEARN = 0.5  # that the supervisor has had the signal too

_install, _installed = _signal.signal, _signal.getsignal


class Termination:
    """The script sets and reads its handler as usual, and gets any SIGTERM that is no eviction."""

    def __init__(self, marker: str, tracker: Tracker) -> None:
        self._marker, self._tracker = marker, tracker
        self._handler = _installed(_signal.SIGTERM)
        self._set(_signal.SIGTERM, self._handler)
        _signal.signal, _signal.getsignal = self._set, self._get

    def _get(self, number: int) -> Any:
        return self._handler if number == _signal.SIGTERM else _installed(number)

    def _set(self, number: int, handler: Any) -> Any:
        if number != _signal.SIGTERM or not (callable(handler) or handler in (0, 1)):
            return _install(number, handler)
        _install(number, handler if handler == _signal.SIG_IGN else self._on_signal)
        before, self._handler = self._handler, handler
        return before

    def step_aside(self) -> None:
        if _signal.signal == self._set:
            _signal.signal, _signal.getsignal = _install, _installed
            _install(_signal.SIGTERM, self._handler)

    def _on_signal(self, number: int, frame: Any) -> None:
        give_up = time.time() + _SECONDS_TO_LEARN
        while not (is_eviction := os.path.exists(self._marker)) and time.time() < give_up:
            time.sleep(0.005)
        if not is_eviction and callable(self._handler):
            self._handler(number, frame)
        # A child that the signal has killed would leave the script with a wrong result.
        elif not is_eviction or self._tracker.may_have_children:
            _install(number, _signal.SIG_DFL)
            _signal.raise_signal(number)
