"""Where new bytes go in the checkpoint file, and how they get there."""

import ctypes
import errno
import heapq
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from ckptwrap import files
from ckptwrap.store import layout
from ckptwrap.store.records import Extent

_BULK_BYTES = 1 << 18  # from this size on, a write is aligned, and may go into dead space
_BLOCK = 4096
_WRITE_BEHIND_BYTES = 8 << 20
_MOST_UNSYNCED_BYTES = 64 << 20  # once the page cache is off limits
_LEAST_TIMED_BYTES = 32 << 20
_SYNC_FILE_RANGE_WRITE = 2


class Space:
    """Threads may share it. It never writes where `offer_holes` has not allowed, but at the end."""

    def __init__(self, descriptor: int, end: int) -> None:
        self._descriptor = descriptor
        self.end = self._committed_end = end
        self.uncommitted = 0
        self.cache_room = float("inf")  # the page cache counts as the job's memory
        self.rate = 0.0  # bytes per second, of the last large commit
        self._holes: list[tuple[int, int]] = []  # a heap of negative lengths, and offsets
        self._live: Callable[[], Iterable[Extent] | None] | None = None
        self._lock = threading.Lock()
        self._unstarted = self._unsynced = 0
        self._seconds = 0.0
        self._may_bypass: bool | None = None

    def offer_holes(self, live: Callable[[], Iterable[Extent] | None]) -> None:
        """Until the next sync, what is committed but not live may be overwritten.

        `live` is called if that ever matters, and may withdraw the offer.
        """
        self._live = live

    def _find_holes(self, live: Iterable[Extent]) -> None:
        start = layout.DATA_OFFSET
        for offset, length in (*sorted(each[:2] for each in live), (self._committed_end, 0)):
            room = min(offset, self._committed_end) // _BLOCK * _BLOCK - _aligned(start)
            if room >= _BULK_BYTES:
                heapq.heappush(self._holes, (-room, _aligned(start)))
            start = max(start, offset + length)

    def put(self, data: bytes | memoryview) -> int:
        """Returns the offset."""
        with self._lock:
            offset = self._allocate(len(data))
            self._write_cached(data, offset)
            return offset

    def put_slot(self, slot: memoryview, length: int, is_urgent: bool) -> int:
        """Writes the start of a slot, which is aligned, so that it can bypass the page cache.

        That takes next to no CPU time or memory, but lasts as long as the disk needs.
        """
        with self._lock:
            offset = self._allocate(length)
            may_cache = length < _BULK_BYTES or (is_urgent and length <= self.cache_room)
            if may_cache or not self._write_directly(slot, length, offset):
                self._write_cached(slot[:length], offset)
            return offset

    def _allocate(self, length: int) -> int:
        self.uncommitted += length
        if length >= _BULK_BYTES:
            length = _aligned(length)
            find_live, self._live = self._live, None
            if find_live and (live := find_live()) is not None:
                self._find_holes(live)
            if self._holes and length <= -self._holes[0][0]:
                negative_room, offset = self._holes[0]
                heapq.heapreplace(self._holes, (negative_room + length, offset + length))
                return offset
            self.end = _aligned(self.end)
        self.end += length
        return self.end - length

    def _write_cached(self, data: bytes | memoryview, offset: int) -> None:
        started = time.monotonic()
        files.write_at(self._descriptor, data, offset)
        self.cache_room -= len(data)
        self._unstarted += len(data)
        self._unsynced += len(data)
        if self.cache_room < 0 and self._unsynced > _MOST_UNSYNCED_BYTES:
            self._unsynced = 0
            os.fdatasync(self._descriptor)
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        elif self._unstarted > _WRITE_BEHIND_BYTES:  # the disk works while we do, not after
            self._unstarted, whole = 0, ctypes.c_int64(0)
            files.libc().sync_file_range(self._descriptor, whole, whole, _SYNC_FILE_RANGE_WRITE)
        self._seconds += time.monotonic() - started

    def _write_directly(self, slot: memoryview, length: int, offset: int) -> bool:
        if self._may_bypass is None:  # over a network, each such write would wait for the server
            self._may_bypass = bool(os.major(os.fstat(self._descriptor).st_dev))
        if not self._may_bypass:
            return False
        started = time.monotonic()
        slot[length : _aligned(length)] = bytes(_aligned(length) - length)
        try:
            # A descriptor of its own, as other threads may be reading through ours.
            with files.opened(f"/proc/self/fd/{self._descriptor}", os.O_RDWR | os.O_DIRECT) as own:
                files.write_at(own, slot[: _aligned(length)], offset)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EACCES):
                raise
            self._may_bypass = False
        self._seconds += time.monotonic() - started
        return self._may_bypass

    def sync(self) -> None:
        """What has been put is on the disk, and a header may point at it from now on."""
        started = time.monotonic()
        os.fdatasync(self._descriptor)
        if self.uncommitted >= _LEAST_TIMED_BYTES:
            self.rate = self.uncommitted / (self._seconds + time.monotonic() - started)
        self._committed_end = self.end
        self._forget()

    def discard(self) -> None:
        """Give back the space of everything put since the last sync."""
        self.end = self._committed_end
        self._forget()
        with suppress(OSError):
            os.ftruncate(self._descriptor, self.end)

    def _forget(self) -> None:
        self.uncommitted = self._unstarted = self._unsynced = 0
        self._holes, self._live, self._seconds = [], None, 0.0


def _aligned(number: int) -> int:
    return -(-number // _BLOCK) * _BLOCK
