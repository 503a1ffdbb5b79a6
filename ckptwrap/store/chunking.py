"""Cuts files and buffers into chunks, along the cuts of the generation before."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckptwrap import files
from ckptwrap.store import layout, npy
from ckptwrap.store.codecs import Array
from ckptwrap.store.records import Entry, Extent

_HEAD_BYTES = 4096  # a growing file may keep a count in its header, so that is a chunk of its own
_FILE_CHUNK_BYTES = 1 << 20
_LEAST_BUFFER_CHUNK_BYTES = 1 << 16
_CHUNKS_PER_BUFFER = 128  # so that a small change costs a small share of it
_MOST_SHORT_CHUNKS = 64
_LEAST_LOSSY_BYTES = 1 << 16
_LEAST_NUMERIC_BYTES = 8 << 20  # which repays the import of NumPy


class Source(NamedTuple):
    """A file or a buffer to be stored. Threads may read it at once."""

    size: int
    read_into: Callable[[int, memoryview], None]  # from an offset
    earlier: Sequence[Extent] = ()
    is_buffer: bool = False
    only_grows: bool = False  # past the head, what `earlier` holds need not be read
    tolerance: float = 0.0  # if it is a .npy file of floats


class File(NamedTuple):
    name: str
    status: os.stat_result
    earlier: Entry | None = None
    prefix: int | None = None  # of a file that only grows: how much of it to store

    def source(self) -> Source:
        earlier, size = self.earlier, self.status.st_size if self.prefix is None else self.prefix
        source = Source(
            size, partial(files.read_into, self.name), earlier.extents if earlier else ()
        )
        if self.prefix is None or not earlier or not 0 < earlier.size <= size:
            return source
        length, checksum, _ = earlier.extents[-1].content_key  # has it really only grown?
        end = memoryview(bytearray(length))
        source.read_into(earlier.size - length, end)
        return source._replace(only_grows=layout.checksum(end) == checksum)

    def entry(self, extents: list[Extent]) -> Entry:
        status = self.status
        if len(extents) > 1 and os.stat(self.name).st_ino != status.st_ino:
            raise OSError(errno.EIO, "it was replaced while it was being saved", self.name)
        mode = stat.S_IMODE(status.st_mode)
        return Entry(self.name, mode=mode, modified=status.st_mtime_ns, extents=extents)


class Chunk:
    __slots__ = ("array", "extent", "length", "offset", "old", "source", "twin")

    def __init__(self, source: Source, offset: int, length: int, old: Extent | None) -> None:
        self.source, self.offset, self.length, self.old = source, offset, length, old
        self.array: Array | None = None
        self.extent: Extent | None = None  # once it is stored, or known to be
        self.twin: Chunk | None = None  # another with the same content, which is being stored

    @property
    def rounding(self) -> str:
        """What sets its stored form apart from that of an exact chunk, if anything."""
        array = self.array
        return f"{array.form.kind} {array.tolerance!r}" if array and array.tolerance else ""


def cut(source: Source, most: int) -> Iterator[Chunk]:
    """No chunk that is to be rounded is longer than `most`, a power of two."""
    array = _array(source)
    if array and array.tolerance:
        usual = min(layout.MOST_CHUNK_BYTES, most)  # room for several planes of a grid
    elif source.is_buffer:
        share = 1 << (source.size // _CHUNKS_PER_BUFFER).bit_length() >> 1
        usual = min(max(share, _LEAST_BUFFER_CHUNK_BYTES), _FILE_CHUNK_BYTES)
    else:
        usual = _FILE_CHUNK_BYTES
    # A buffer's chunks are found by their content, and it is always cut in the same places.
    candidates = iter(() if source.is_buffer else _worth_sharing(source.earlier))
    offset = 0
    while offset < source.size:
        old = next(candidates, None)
        length = min(source.size - offset, usual if offset else _HEAD_BYTES)
        chunk = Chunk(source, offset, min(length, old.size) if old else length, old)
        if offset >= _HEAD_BYTES:
            chunk.array = array
            if source.only_grows and old and old.size == chunk.length:
                chunk.extent = old
        yield chunk
        offset += chunk.length


def _array(source: Source) -> Array | None:
    least = _LEAST_LOSSY_BYTES if source.tolerance else _LEAST_NUMERIC_BYTES
    if not source.is_buffer or source.size < least:
        return None
    head = bytearray(_HEAD_BYTES)
    source.read_into(0, memoryview(head))
    form = npy.form(bytes(head))
    if not form or source.size % int(form.kind[1]):
        return None
    return Array(form, source.tolerance if form.is_float else 0.0)


def _worth_sharing(extents: Sequence[Extent]) -> Sequence[Extent]:
    """A growing file gains a short chunk at each commit. A long run of them is written as one."""
    keep = len(extents)
    total = 0
    while keep and total + extents[keep - 1].size <= _FILE_CHUNK_BYTES:
        keep -= 1
        total += extents[keep].size
    return extents[:keep] if len(extents) - keep > _MOST_SHORT_CHUNKS else extents
