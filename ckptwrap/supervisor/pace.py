"""How fast a checkpoint's bytes travel, which decides whether compressing them pays."""

import math
import os

from ckptwrap.store.intake import Policy
from ckptwrap.store.records import History
from ckptwrap.supervisor.context import Context

_ASSUMED_DISK_RATE = 2e9  # bytes per second, until they are measured
_ASSUMED_LINK_RATE = 100e6
_LEAST_TIMED_BYTES = 32 << 20


def disk_rate(history: History) -> float:
    return history.disk_rate or _ASSUMED_DISK_RATE


def policy(context: Context, history: History) -> Policy:
    is_uploaded = context.transport.on_request or context.transport.on_eviction
    link = (history.link_rate or _ASSUMED_LINK_RATE) if is_uploaded else math.inf
    rate = min(disk_rate(history), link)
    usual = Policy(rate)
    return Policy(rate, min(context.options.compression_memory or usual.memory, usual.memory))


def link_rate(context: Context) -> float:
    """0 if unknown. After a restart in place, the upload lay between the last write and now."""
    status = os.stat(context.checkpoint)
    seconds = context.started - status.st_mtime
    is_telling = context.transport.on_request and status.st_size >= _LEAST_TIMED_BYTES
    return status.st_size / seconds if is_telling and seconds > 0 else 0.0
