"""Memory for chunks on their way to the disk. The system has it back as soon as we are done."""

import mmap
from collections.abc import Iterator
from contextlib import suppress

from ckptwrap.store import layout

SLOT_BYTES = layout.MOST_CHUNK_BYTES


def fresh(size: int = SLOT_BYTES) -> memoryview:
    """Aligned to a page. It takes up memory only where it is touched."""
    memory = mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    if size >= SLOT_BYTES:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Slots:
    """Holds a copy of what has changed, so that the program need not wait for the disk."""

    def __init__(self) -> None:
        self.capacity = 0  # bytes that may be taken
        self.taken = 0
        self._ready: list[memoryview] = []

    @property
    def ready(self) -> int:
        return len(self._ready) * SLOT_BYTES

    def warm(self, size: int) -> Iterator[None]:
        """Touching memory for the first time is slow, so this does it while the program works."""
        pages = bytes(SLOT_BYTES // mmap.PAGESIZE)
        with suppress(OSError):
            while self.ready < size:
                self._ready.append(fresh())
                self._ready[-1][:: mmap.PAGESIZE] = pages
                yield

    def allow(self, size: int) -> None:
        """Slots are not filled to the brim, and each thread has one in hand."""
        self.capacity = size + size // 8 + 4 * SLOT_BYTES

    def take(self) -> memoryview | None:
        if self.taken + SLOT_BYTES > self.capacity:
            return None
        try:
            slot = self._ready.pop() if self._ready else fresh()
        except OSError:  # as under ulimit -v
            return None
        self.taken += SLOT_BYTES
        return slot

    def drop_spare(self) -> None:
        self._ready.clear()
