"""watchdog's inotify calls, without its observers and their threads."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

from watchdog.observers.inotify_c import InotifyConstants, inotify_add_watch, inotify_init

from ckptwrap.messages import Refusal

Inotify = InotifyConstants
_EVENT = struct.Struct("iIII")


def _no_inotify() -> Refusal:
    return Refusal(
        f"cannot watch the job's files: {os.strerror(ctypes.get_errno())}. Ask the machine's "
        "administrator to raise fs.inotify.max_user_instances and fs.inotify.max_user_watches"
    )


def new_queue() -> int:
    queue = inotify_init()
    if queue < 0:
        raise _no_inotify()
    os.set_blocking(queue, False)
    os.set_inheritable(queue, False)
    return queue


def add_watch(queue: int, path: str, mask: int) -> int:
    watch = inotify_add_watch(queue, os.fsencode(path), mask)
    if watch < 0 and os.access(path, os.R_OK):
        raise _no_inotify()
    return watch


def read(queue: int) -> Iterator[tuple[int, int, int, str]]:
    with suppress(BlockingIOError):
        data = os.read(queue, 1 << 21)  # room for all that the kernel will queue
        offset = 0
        while offset < len(data):
            watch, mask, cookie, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            yield watch, mask, cookie, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
