"""What the script has asked for through `import ckptwrap`. Snapshots carry all of it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, Callable

before_save: list[Callable[[], object]] = []
after_restore: list[Callable[[], object]] = []
kept: list[tuple[Callable[[], Any], Callable[[Any], object]]] = []
left_out: list[tuple[Any, Callable[[], Any] | None]] = []
trusted: list[str] = []
at_exit: list[tuple[Any, Any, Any]] = []

request_save: Callable[[], None] | None = None  # set while ckptwrap protects the script
is_lossy = False  # the user has named arrays, so their names are needed


class NotHere(Exception):
    """The script wants its snapshots taken elsewhere."""


class Loop:
    """An iterator at whose steps alone snapshots are taken."""

    def __init__(self, items: Any) -> None:
        self.source = None if hasattr(items, "__iter__") or not callable(items) else items
        self.iterator: Iterator[Any] | None = None if self.source else iter(items)
        self.done = 0

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        if self.iterator is None:
            assert self.source
            self.iterator = iter(self.source())
            for _ in range(self.done):
                next(self.iterator)
        item = next(self.iterator)
        self.done += 1
        return item

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "iterator": None if self.source else self.iterator}
