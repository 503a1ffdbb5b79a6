"""Writing a checkpoint: appending chunks, committing generations, reclaiming dead space."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ckptwrap import files
from ckptwrap.messages import Refusal
from ckptwrap.store import layout
from ckptwrap.store.layout import Damage, Flags, Header
from ckptwrap.store.reader import Reader
from ckptwrap.store.records import Entry, Extent, Manifest

_MODE = 0o600
_HEAD_BYTES = 4096  # a growing file may keep a count in its header, so that is a chunk of its own
_MOST_SHORT_CHUNKS = 64
_NEGLIGIBLE_BYTES = 1 << 16

Read = Callable[[int, int], bytes | bytearray]  # from an offset, a length


class Writer(Reader):
    """The one process that may change a checkpoint.

    Chunks are only ever appended. They belong to the checkpoint once a header points at a manifest
    that lists them, so a crash at any moment leaves the last commit whole.
    """

    def __init__(self, path: str, out_of_time: Callable[[], bool] = lambda: False) -> None:
        super().__init__(path, _open_locked(path))
        self._out_of_time = out_of_time
        self._end = self._committed_end = max(self.size, layout.DATA_OFFSET)
        self._extents: dict[Extent, set[Extent]] = {}  # of each manifest, to count live bytes
        self._may_reuse = True
        self._by_content: dict[tuple[int, int], Extent] = {}
        status = os.fstat(self._descriptor)
        if status.st_size and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            self.close()
            raise Refusal(
                f"another user owns or can write {path}, so it cannot be trusted. If you know "
                "where it came from, make it yours alone: copy it, then chmod 600 the copy"
            )

    def close(self) -> None:
        os.close(self._descriptor)

    def put_file(
        self, name: str, earlier: Entry | None, size: int | None = None, append_only: bool = False
    ) -> Entry:
        """Store the first `size` bytes of a file, sharing the chunks that `earlier` still matches.

        If the file is `append_only`, only the two ends of what `earlier` holds are read.
        """
        with files.opened(name) as source:
            status = os.fstat(source)
            size = status.st_size if size is None else size

            def read(offset: int, length: int) -> bytes:
                data = os.pread(source, length, offset)
                if len(data) != length:
                    raise OSError(errno.EIO, "it shrank while it was being saved", name)
                return data

            if append_only and earlier and earlier.extents:
                _, length, checksum = earlier.extents[-1]
                append_only = earlier.size <= size and (
                    layout.checksum(read(earlier.size - length, length)) == checksum
                )
            extents = self._put(read, size, earlier, append_only, None)
        mode = stat.S_IMODE(status.st_mode)
        return Entry(name, mode=mode, modified=status.st_mtime_ns, extents=extents)

    def offer_for_sharing(self, entries: Iterable[Entry]) -> None:
        """The buffers that are put next may share chunks with these, and with each other."""
        extents = (each for entry in entries for each in entry.extents if self._may_reuse)
        self._by_content = {each[1:]: each for each in extents}

    def put_buffer(self, name: str, size: int, read: Read, earlier: Entry | None) -> Entry:
        return Entry(name, extents=self._put(read, size, earlier, False, self._by_content))

    def _put(
        self,
        read: Read,
        size: int,
        earlier: Entry | None,
        trust: bool,
        known: dict[tuple[int, int], Extent] | None,
    ) -> list[Extent]:
        candidates = iter(_worth_sharing(earlier.extents) if earlier and self._may_reuse else ())
        extents = []
        offset = 0
        while offset < size:
            if self._out_of_time():
                raise TimeoutError(errno.ETIMEDOUT, "the grace time ran out")
            old = next(candidates, None)
            length = min(size - offset, layout.CHUNK_BYTES if offset else _HEAD_BYTES)
            length = min(length, old[1]) if old else length
            if old and length == old[1] and trust and offset >= _HEAD_BYTES:
                extents.append(old)
            else:
                data = read(offset, length)
                checksum = layout.checksum(data)
                if old and old[1:] == (length, checksum):
                    extents.append(old)
                elif known is None:
                    extents.append(self._append(data, checksum))
                else:
                    extents.append(known.get((length, checksum)) or self._append(data, checksum))
                    known[length, checksum] = extents[-1]
            offset += length
        return extents

    def _append(self, data: bytes | bytearray, checksum: int) -> Extent:
        files.write_at(self._descriptor, data, self._end)
        self._end += len(data)
        return self._end - len(data), len(data), checksum

    def _append_manifest(self, manifest: Manifest) -> Extent:
        data = layout.encode_manifest(manifest)
        place = self._append(data, layout.checksum(data))
        self._extents[place] = _extents_of(manifest)
        return place

    @property
    def may_reuse(self) -> bool:
        """False from the discovery of damage until a commit has written everything anew."""
        return self._may_reuse

    @property
    def uncommitted(self) -> int:
        return self._end - self._committed_end

    def discard(self) -> None:
        """Give back the space of everything put since the last commit."""
        self._end = self._committed_end
        with suppress(OSError):
            os.ftruncate(self._descriptor, self._end)

    def commit(self, manifest: Manifest, flags: Flags) -> None:
        """Durably add a generation. The one that was newest becomes the fallback."""
        previous = self.header.newest
        self._publish(manifest, self.header._replace(previous=previous), flags)
        self._may_reuse = True

    def amend(self, manifest: Manifest, flags: Flags) -> None:
        """Durably replace the newest generation's manifest, and keep the fallback as it is."""
        self._publish(manifest, self.header, flags)

    def _publish(self, manifest: Manifest, header: Header, flags: Flags) -> None:
        newest = self._append_manifest(manifest)
        os.fdatasync(self._descriptor)
        self._write_header(header._replace(newest=newest, flags=header.flags | flags))

    def _write_header(self, header: Header) -> None:
        header = header._replace(sequence=header.sequence + 1, end=self._end)
        data = layout.encode_header(header)
        # A stale or damaged copy is overwritten first, so that a good one is on disk throughout.
        first, second = (1, 0) if self.header_copies[1] != self.header else (0, 1)
        self._committed_end = self._end  # even a failed write may reach the disk
        files.write_at(self._descriptor, data, layout.HEADER_OFFSETS[first])
        os.fdatasync(self._descriptor)
        files.write_at(self._descriptor, data, layout.HEADER_OFFSETS[second])
        self.header, self.header_copies = header, [header, header]
        live = header.generations()
        self._extents = {place: each for place, each in self._extents.items() if place in live}

    def fall_back(self) -> None:
        """Forget the newest generation, which is damaged."""
        self.header = self.header._replace(newest=self.header.previous, previous=layout.NOWHERE)

    @contextmanager
    def _rewriting(self) -> Iterator[Reader]:
        """Write to a new file, which replaces the old one if the block succeeds. Yields the old."""
        old, before = Reader(self.path, self._descriptor), vars(self).copy()
        try:
            with files.replacing(os.path.realpath(self.path), _MODE) as descriptor:
                self._descriptor = os.dup(descriptor)
                _lock(self._descriptor, self.path)
                self._end = self._committed_end = layout.DATA_OFFSET
                self._extents, self._checked = {}, set()
                yield old
        except BaseException:
            if self._descriptor != before["_descriptor"]:
                self.close()
            vars(self).update(before)
            raise
        os.close(before["_descriptor"])

    def begin(self, build: Callable[[], tuple[Manifest, Flags]]) -> Manifest:
        """Replace the whole checkpoint with the one generation that `build` puts together."""
        with self._rewriting():
            manifest, flags = build()
            place = self._append_manifest(manifest)
            self._write_header(Header(flags, self.header.sequence, newest=place, origin=place))
        return manifest

    def set_aside(self) -> str:
        """Rename a damaged checkpoint, and go on with an empty one."""
        aside, number = f"{self.path}.damaged", 1
        while os.path.lexists(aside):
            number += 1
            aside = f"{self.path}.damaged{number}"
        os.rename(self.path, aside)
        self.close()
        Reader.__init__(self, self.path, _open_locked(self.path))
        return aside

    def compact(self, tolerance: float) -> bool:
        """Reclaim dead space if it exceeds `tolerance` times the live data.

        If it returns True the chunks have moved, and manifests in memory are out of date.
        """
        places = self.header.generations()
        for place in places:
            if place not in self._extents:
                with suppress(Damage):
                    self._extents[place] = _extents_of(self.manifest(place))
        live = sum(length for _, length, _ in set(places).union(*self._extents.values()))
        if self.size - layout.DATA_OFFSET - live <= max(live * tolerance, _NEGLIGIBLE_BYTES):
            return False
        try:
            with self._rewriting() as old:
                self._copy_generations(old)
        except Damage as damage:
            self._may_reuse = False
            raise OSError(errno.EIO, f"it is damaged on disk: {damage}", self.path) from None
        return True

    def _copy_generations(self, old: Reader) -> None:
        moved: dict[Extent, Extent] = {}
        header = self.header
        # Oldest first: a file that is cut short then loses its newest generation, not all of them.
        for place in reversed(header.generations()):
            try:
                manifest = old.manifest(place)
                for entry in manifest.entries():
                    for extent in entry.extents:
                        if extent not in moved:
                            if self._out_of_time():
                                raise TimeoutError(errno.ETIMEDOUT, "the grace time ran out")
                            moved[extent] = self._append(old.read(extent), extent[2])
                    entry.extents = [moved[extent] for extent in entry.extents]
                moved[place] = self._append_manifest(manifest)
            except Damage:
                if place == header.newest:
                    raise
        newest, previous, origin = (
            moved.get(place, layout.NOWHERE)
            for place in (header.newest, header.previous, header.origin)
        )
        self._write_header(header._replace(newest=newest, previous=previous, origin=origin))


def _extents_of(manifest: Manifest) -> set[Extent]:
    return {extent for entry in manifest.entries() for extent in entry.extents}


def _worth_sharing(extents: list[Extent]) -> list[Extent]:
    """A growing file gains a short chunk at each commit. A long run of them is written as one."""
    keep = len(extents)
    total = 0
    while keep and total + extents[keep - 1][1] <= layout.CHUNK_BYTES:
        keep -= 1
        total += extents[keep][1]
    return extents[:keep] if len(extents) - keep > _MOST_SHORT_CHUNKS else extents


def _open_locked(path: str) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, _MODE)
        try:
            _lock(descriptor, path)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)  # its holder replaced the file just before we locked the old one


def _lock(descriptor: int, path: str) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refusal(
            f"another ckptwrap is running with {path}. Wait for it, or give this job its own "
            "folder or --checkpoint"
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):  # mounts with no locks
            raise
