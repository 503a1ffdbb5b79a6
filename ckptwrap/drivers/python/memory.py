"""The memory of a script that is waiting for us, read and filled from outside."""

import ctypes
import threading
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from ckptwrap import files
from ckptwrap.agents.channel import Channel, region

_MOST_REGIONS = 1024  # that the kernel takes in one call

Region = tuple[int, int]  # an address and a length


class Memory:
    """The kernel copies straight between us. Where that is forbidden, the agent uses its socket."""

    def __init__(self, channel: Channel, pid: int) -> None:
        self._channel, self._pid = channel, pid
        self._is_direct = True
        self._lock = threading.Lock()

    def move(self, direction: str, regions: list[Region], view: memoryview) -> None:
        """`direction` is "read" or "write", and the regions together are as long as the view."""
        if self._is_direct and self._move_directly(direction, regions, view):
            return
        self._is_direct = False
        with self._lock:
            self._channel.send(direction, regions)
            if direction == "read":
                self._channel.read_into(view)
            else:
                self._channel.connection.sendall(view)

    def _move_directly(self, direction: str, regions: list[Region], view: memoryview) -> bool:
        call = getattr(files.libc(), f"process_vm_{direction}v")
        view = memoryview(bytearray(view)) if view.readonly else view
        address, _ = region(view)
        word, pointer = ctypes.c_ulong, ctypes.c_void_p
        for start in range(0, len(regions), _MOST_REGIONS):
            some = regions[start : start + _MOST_REGIONS]
            length = sum(each for _, each in some)
            ours, theirs = array("L", (address, length)), array("L", [x for y in some for x in y])
            here, there = (pointer(each.buffer_info()[0]) for each in (ours, theirs))
            if call(self._pid, here, word(1), there, word(len(some)), word(0)) != length:
                return False
            address += length
        return True


class Scattered:
    """Regions of that memory, as one run of bytes."""

    def __init__(self, memory: Memory, regions: Sequence[Region]) -> None:
        self._memory, self._regions = memory, regions
        self._starts = list(accumulate((length for _, length in regions), initial=0))
        self.size = self._starts[-1]

    def read_into(self, offset: int, view: memoryview) -> None:
        self._memory.move("read", self._between(offset, offset + len(view)), view)

    def write(self, offset: int, view: memoryview) -> None:
        self._memory.move("write", self._between(offset, offset + len(view)), view)

    def _between(self, start: int, end: int) -> list[Region]:
        regions = []
        index = bisect_right(self._starts, start) - 1
        while start < end:
            stop = min(end, self._starts[index + 1])
            regions.append((self._regions[index][0] + start - self._starts[index], stop - start))
            start, index = stop, index + 1
        return regions
