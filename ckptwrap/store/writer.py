"""Writing a checkpoint: committing generations, and reclaiming dead space."""

import errno
import fcntl
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ckptwrap import files
from ckptwrap.crew import Crew
from ckptwrap.messages import Refusal
from ckptwrap.store import layout
from ckptwrap.store.chunking import File, Source
from ckptwrap.store.intake import Intake, Policy
from ckptwrap.store.layout import Damage, Flags, Header
from ckptwrap.store.reader import Piece, Reader
from ckptwrap.store.records import Entry, Extent, Manifest
from ckptwrap.store.space import Space

_MODE = 0o600
_NEGLIGIBLE_BYTES = 1 << 16
_FLOCK = struct.Struct("hhqqi4x")


class Writer(Reader):
    """The one process that may change a checkpoint.

    Nothing that the header leads to is ever overwritten. New chunks belong to the checkpoint once
    a header points at a manifest that lists them, so a crash at any moment leaves the last commit.
    """

    def __init__(self, path: str, crew: Crew | None = None) -> None:
        super().__init__(path, _open_locked(path), crew)
        self.space = Space(self._descriptor, max(self.size, layout.DATA_OFFSET))
        self.policy = Policy()
        self._extents: dict[Extent, set[Extent]] = {}  # of each manifest
        self._may_reuse = True
        status = os.fstat(self._descriptor)
        if status.st_size and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            self.close()
            raise Refusal(
                f"another user owns or can write {path}, so it cannot be trusted. If you know "
                "where it came from, make it yours alone: copy it, then chmod 600 the copy"
            )

    def close(self) -> None:
        os.close(self._descriptor)

    def intake(self, sources: Sequence[Source], stored: Iterable[Extent] = ()) -> Intake:
        """Buffers may share the `stored` chunks."""
        if not self._may_reuse:
            sources, stored = [each._replace(earlier=()) for each in sources], ()
        return Intake(self.space, self.crew, self.policy, sources, stored)

    def put_files(self, wanted: Sequence[File]) -> list[Entry]:
        intake = self.intake([each.source() for each in wanted])
        intake.read()
        return [each.entry(extents) for each, extents in zip(wanted, intake.finish(), strict=True)]

    def _put_manifest(self, manifest: Manifest) -> Extent:
        data = layout.encode_manifest(manifest)
        place = Extent(self.space.put(data), len(data), layout.checksum(data))
        self._extents[place] = _extents_of(manifest)
        return place

    @property
    def may_reuse(self) -> bool:
        """False from the discovery of damage until a commit has written everything anew."""
        return self._may_reuse

    def discard(self) -> None:
        """Forget everything put since the last commit. What is put next may fill dead space."""
        self.space.discard()
        self.space.offer_holes(lambda: None if self._is_being_read() else self._live(self.header))

    def _is_being_read(self) -> bool:
        """A reader may still go by an older header."""
        with suppress(OSError):
            wanted = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0)
            kind, *_ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_GETLK, wanted))
            return bool(kind == fcntl.F_RDLCK)
        return False

    def _live(self, header: Header) -> set[Extent]:
        places = header.generations()
        for place in places:
            if place not in self._extents:
                with suppress(Damage):
                    self._extents[place] = _extents_of(self.manifest(place))
        return set(places).union(*(self._extents.get(place, ()) for place in places))

    def commit(self, manifest: Manifest, flags: Flags) -> None:
        """Durably add a generation. The one that was newest becomes the fallback."""
        previous = self.header.newest
        self._publish(manifest, self.header._replace(previous=previous), flags)
        self._may_reuse = True

    def amend(self, manifest: Manifest, flags: Flags) -> None:
        """Durably replace the newest generation's manifest, and keep the fallback as it is."""
        self._publish(manifest, self.header, flags)

    def _publish(self, manifest: Manifest, header: Header, flags: Flags) -> None:
        newest = self._put_manifest(manifest)
        self._write_header(header._replace(newest=newest, flags=header.flags | flags))

    def _write_header(self, header: Header) -> None:
        self.space.sync()
        header = header._replace(sequence=header.sequence + 1, end=self.space.end)
        data = layout.encode_header(header)
        # A stale or damaged copy is overwritten first, so that a good one is on disk throughout.
        first, second = (1, 0) if self.header_copies[1] != self.header else (0, 1)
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
        old, before = Reader(self.path, self._descriptor, self.crew), vars(self).copy()
        try:
            with files.replacing(os.path.realpath(self.path), _MODE) as descriptor:
                self._descriptor = os.dup(descriptor)
                _lock(self._descriptor, self.path)
                self.space = Space(self._descriptor, layout.DATA_OFFSET)
                self.space.cache_room = before["space"].cache_room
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
            place = self._put_manifest(manifest)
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
        Writer.__init__(self, self.path, self.crew)
        return aside

    def compact(self, tolerance: float, most_fallback_bytes: float = float("inf")) -> bool:
        """Reclaim dead space if it exceeds `tolerance` times the live data.

        A fallback that takes more room than is given counts as dead. If it returns True the chunks
        have moved, and manifests in memory are out of date.
        """
        header = self.header
        live = _length(self._live(header))
        if live > most_fallback_bytes:
            alone = header._replace(previous=layout.NOWHERE)
            if live - (least := _length(self._live(alone))) > most_fallback_bytes:
                header, live = alone, least
        if self.size - layout.DATA_OFFSET - live <= max(live * tolerance, _NEGLIGIBLE_BYTES):
            return False
        try:
            with self._rewriting() as old:
                self._copy_generations(old, header)
        except Damage as damage:
            self._may_reuse = False
            raise OSError(errno.EIO, f"it is damaged on disk: {damage}", self.path) from None
        return True

    def _copy_generations(self, old: Reader, header: Header) -> None:
        offsets: dict[int, int] = {}

        def move(offset: int, data: memoryview) -> None:
            offsets[offset] = self.space.put(data)

        moved: dict[Extent, Extent] = {}
        # Oldest first: a file that is cut short then loses its newest generation, not all of them.
        for place in reversed(header.generations()):
            try:
                manifest = old.manifest(place)
                pieces = {
                    each.offset: Piece(entry.name, each, each.offset, move)
                    for entry in manifest.entries()
                    for each in entry.extents
                    if each.offset not in offsets
                }
                old.pour(list(pieces.values()), unpack=False)
            except Damage:
                if place == header.newest:
                    raise
                continue
            for entry in manifest.entries():
                entry.extents = [Extent(offsets[each.offset], *each[1:]) for each in entry.extents]
            moved[place] = self._put_manifest(manifest)
        newest, previous, origin = (
            moved.get(place, layout.NOWHERE)
            for place in (header.newest, header.previous, header.origin)
        )
        self._write_header(header._replace(newest=newest, previous=previous, origin=origin))


def _length(extents: Iterable[Extent]) -> int:
    return sum(each.length for each in extents)


def _extents_of(manifest: Manifest) -> set[Extent]:
    return {extent for entry in manifest.entries() for extent in entry.extents}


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
