"""The files that a program was seen to read, which must be the same when it resumes."""

import os
import time
from collections.abc import Collection, Iterable

from ckptwrap.messages import Refusal, StartOver, say, some
from ckptwrap.store.records import Step
from ckptwrap.supervisor.context import Context

_MOST_HASHED_BYTES = 1 << 30  # a larger file is known by its size
_MOST_STRAYS = 20


class Sources:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._launched = self._begun = time.time()
        self._known: set[str] = set()
        self._listing: set[str] = set()

    def _fingerprint(self, name: str) -> str:
        size = os.path.getsize(name) if os.path.isfile(name) else 0
        return (
            f"{size} bytes" if size > _MOST_HASHED_BYTES else self._context.workspace.digest(name)
        )

    def begin(self, resumed: Step | None) -> None:
        self._begun, self._known = time.time(), set(resumed.sources if resumed else ())
        self._listing = set(os.listdir()).difference(resumed.strays if resumed else ())
        if lost := [
            name for name in (resumed.strays if resumed else ()) if not os.path.lexists(name)
        ]:
            say(
                f"{some(lost)} appeared while the job ran, but not through Python, and did not "
                "travel. If the job wrote that, name it with --output and start over"
            )

    def _is_older(self, name: str, moment: float) -> bool:
        return not os.path.exists(name) or os.stat(name).st_ctime < moment

    def fingerprints(self, names: Iterable[str], own: Collection[str]) -> dict[str, str]:
        """A file that another program has written meanwhile is a result, not a source."""
        self._known.update(names)
        return {
            name: fingerprint
            for name in sorted(self._known.difference(own))
            if not self._context.is_reserved(name)
            and (name.endswith(".py") or self._is_older(name, self._begun))
            and (fingerprint := self._fingerprint(name))
        }

    def strays(self, own: Iterable[str]) -> list[str]:
        """In a shared folder: what has appeared, and may be the job's or a neighbour's."""
        if self._context.scheduler.private:
            return []
        new = set(os.listdir()) - self._listing - {name.split(os.sep)[0] for name in own}
        visible = (x for x in new if not x.startswith((".", "__pycache__")) and ".ckpt" not in x)
        return sorted(x for x in visible if not self._context.is_reserved(x))[:_MOST_STRAYS]

    def check(self, step: Step, undone: Collection[str]) -> None:
        now = {name: self._fingerprint(name) for name in step.sources if name not in undone}
        changed = [name for name, each in now.items() if each != step.sources[name]]
        if not changed:
            return
        what = some(f"{name} {'has changed' if now[name] else 'is missing'}" for name in changed)
        if self._context.options.fresh:
            raise StartOver(what, is_asked_for=True)
        if not any(x.endswith(".py") or self._is_older(x, self._launched) for x in changed):
            raise StartOver(f"the set-up does not give the same files each time: {what}")
        raise Refusal(
            f"{self._context.checkpoint} is another job's unfinished checkpoint: {what}. Put that "
            "back as it was to resume, or add --fresh to start over"
        )
