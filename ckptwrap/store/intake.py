"""Reads chunks into slots, leaves out those that are stored already, and writes the rest."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ckptwrap.crew import Crew
from ckptwrap.store import chunking, codecs, layout, slots
from ckptwrap.store.chunking import Chunk, Source
from ckptwrap.store.records import Extent, Packing
from ckptwrap.store.slots import SLOT_BYTES, Slots
from ckptwrap.store.space import Space

_MEMORY_PER_CHUNK = 6  # what compressing takes, as a multiple of the chunk
_LEAST_CHUNK_BYTES = codecs.LEAST_PACKED_BYTES


class Policy(NamedTuple):
    rate: float = float("inf")  # bytes per second, of the slowest way that the data will go
    memory: int = 96 << 20  # for compression


class _Load(NamedTuple):
    slot: memoryview
    may_wait: bool
    chunks: list[tuple[Chunk, int]]  # as they lie in the slot, each with its checksum


class Intake:
    """One pass over some sources: `read` them, then `finish`."""

    def __init__(
        self,
        space: Space,
        crew: Crew,
        policy: Policy,
        sources: Sequence[Source],
        stored: Iterable[Extent],
    ) -> None:
        """Buffers may share the `stored` chunks, and each other's."""
        self._space, self._crew, self._policy = space, crew, policy
        self._stored = {each.content_key: each for each in stored}
        self._new: dict[tuple[int, int, str], Chunk] = {}
        self._held: list[_Load] = []
        self._lock = threading.Lock()
        chunks = policy.memory // _MEMORY_PER_CHUNK
        self._threads = max(min(crew.size, chunks // SLOT_BYTES), 1)
        self._longest = longest = max(1 << chunks.bit_length() >> 1, _LEAST_CHUNK_BYTES)
        self._chunks = [list(chunking.cut(each, longest)) for each in sources]

    def read(self, copy: Slots | None = None) -> None:
        """What fits into `copy` waits there for `finish`. The rest is written now."""
        unread = [each for chunks in self._chunks for each in chunks if not each.extent]
        sizes = [each.length for each in unread]

        def empty_load() -> _Load:
            with self._lock:
                spare = copy.take() if copy else None
            return _Load(spare or slots.fresh(min(sum(sizes), SLOT_BYTES)), bool(spare), [])

        def hand_on(load: _Load) -> None:
            if load.chunks and load.may_wait:
                self._held.append(load)
            elif load.chunks:
                self._write(load, self._threads, is_urgent=True)

        def work(batches: Iterator[list[Chunk]]) -> None:
            load, end = empty_load(), 0
            for chunk in chain.from_iterable(batches):
                if end + chunk.length > len(load.slot):
                    hand_on(load)
                    load, end = empty_load() if load.may_wait else load._replace(chunks=[]), 0
                # An unchanged chunk is overwritten by the next, so it never leaves the CPU's cache.
                data = load.slot[end : end + chunk.length]
                chunk.source.read_into(chunk.offset, data)
                checksum = layout.checksum(data)
                if not self._is_known(chunk, checksum):
                    load.chunks.append((chunk, checksum))
                    end += chunk.length
            hand_on(load)

        if unread:
            self._crew.run(work, list(_batches(unread)), sizes, self._threads)

    def finish(self) -> list[list[Extent]]:
        """The extents of each source. The program is running again, so a CPU is left to it."""
        threads = max(min(self._crew.size - 1, self._threads), 1)

        def work(turns: Iterator[int]) -> None:
            for _ in turns:
                self._write(self._held.pop(), threads, is_urgent=False)

        self._held.reverse()
        sizes = [chunk.length for load in self._held for chunk, _ in load.chunks]
        self._crew.run(work, range(len(self._held)), sizes, threads)
        return [list(map(_extent, chunks)) for chunks in self._chunks]

    def _is_known(self, chunk: Chunk, checksum: int) -> bool:
        exact = chunk.length, checksum, ""
        if not chunk.source.is_buffer:
            chunk.extent = chunk.old if chunk.old and chunk.old.content_key == exact else None
            return bool(chunk.extent)
        key = chunk.length, checksum, chunk.rounding
        chunk.extent = self._stored.get(key) or self._stored.get(exact)
        if not chunk.extent and (first := self._new.setdefault(key, chunk)) is not chunk:
            chunk.twin = first
        return bool(chunk.extent or chunk.twin)

    def _write(self, load: _Load, threads: int, is_urgent: bool) -> None:
        slot, start, end = load.slot, 0, 0
        placed = []
        for chunk, checksum in load.chunks:
            data = slot[start : start + chunk.length]
            may_pack = chunk.length <= self._longest
            if may_pack and (packed := codecs.pack(data, chunk.array, self._policy.rate / threads)):
                codec, content = packed
                rounding = chunk.rounding if codec == "rounded" else ""
                packing = Packing(codec, chunk.length, checksum, rounding)
                extent = Extent(end, len(content), layout.checksum(content), packing)
                slot[end : end + extent.length] = content
            else:
                extent = Extent(end, chunk.length, checksum)
                if end != start:
                    slot[end : end + extent.length] = data
            placed.append((chunk, extent))
            start, end = start + chunk.length, end + extent.length
        offset = self._space.put_slot(slot, end, is_urgent)
        for chunk, (within, *rest) in placed:
            chunk.extent = Extent(offset + within, *rest)  # type: ignore[arg-type]


def _batches(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """What a thread takes on at a time."""
    batch: list[Chunk] = []
    size = 0
    for chunk in chunks:
        if size + chunk.length > SLOT_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.length
    if batch:
        yield batch


def _extent(chunk: Chunk) -> Extent:
    extent = (chunk.twin or chunk).extent
    assert extent
    return extent
