"""Reading a checkpoint. Every byte is checked against its checksum on the way out."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptwrap import files
from ckptwrap.messages import Refusal, say
from ckptwrap.store import layout
from ckptwrap.store.layout import Damage, Header
from ckptwrap.store.records import Entry, Extent, Manifest


class Reader:
    def __init__(self, path: str, descriptor: int) -> None:
        self.path = path
        self._descriptor = descriptor
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise Refusal(f"{path} is not a file; give the name of a checkpoint file")
        self.header_copies = [
            layout.decode_header(os.pread(descriptor, layout.HEADER_BYTES, offset))
            for offset in layout.HEADER_OFFSETS
        ]
        whole = (copy for copy in self.header_copies if copy)
        self.header = max(whole, key=lambda copy: copy.sequence, default=Header())
        self._checked: set[Extent] = set()

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def has_magic(self) -> bool:
        starts = (os.pread(self._descriptor, len(layout.MAGIC), at) for at in layout.HEADER_OFFSETS)
        return layout.MAGIC in starts

    def read(self, extent: Extent, most: int = layout.CHUNK_BYTES) -> bytes:
        offset, length, expected = extent
        if length > most or offset + length > self.size:
            raise Damage(f"the file ends before byte {offset + length}")
        data = os.pread(self._descriptor, length, offset)
        if layout.checksum(data) != expected:
            raise Damage(f"the {length} bytes at offset {offset} fail their checksum")
        return data

    def manifest(self, place: Extent) -> Manifest:
        return layout.decode_manifest(self.read(place, layout.MAX_MANIFEST_BYTES))

    def newest_readable(self) -> Manifest | None:
        """The newest manifest that can be read, whatever the state of the data that it lists."""
        for place in self.header.generations():
            try:
                return self.manifest(place)
            except Damage:
                continue
        return None

    def whole(self, place: Extent) -> Manifest:
        """The manifest at `place`, after reading all that it lists."""
        manifest = self.manifest(place)
        for entry in manifest.entries():
            for extent in entry.extents:
                if extent not in self._checked:
                    try:
                        self.read(extent)
                    except Damage as damage:
                        raise Damage(f"in {entry.name}, {damage}") from None
                    self._checked.add(extent)
        return manifest

    def problems(self) -> list[str]:
        """Everything that is wrong with the headers and with each generation."""
        if not self.size:
            return []
        if not any(self.header_copies):
            return ["both headers are damaged, or this is not a checkpoint"]
        problems = [] if all(self.header_copies) else ["one of the two headers is damaged"]
        header = self.header
        roles = {header.origin: "first", header.previous: "fallback", header.newest: "newest"}
        for place in header.generations():
            try:
                self.whole(place)
            except Damage as damage:
                problems.append(f"the {roles[place]} generation is damaged: {damage}")
        return problems

    def newest_whole(self) -> tuple[Extent, Manifest] | None:
        """The newest generation with all its data intact. Each that is passed over is reported."""
        for place in self.header.generations():
            try:
                return place, self.whole(place)
            except Damage as damage:
                say(f"a generation of {self.path} is damaged, so it is passed over: {damage}")
        return None

    def shared_length(self, entry: Entry) -> int:
        """How far, in whole chunks, the file of the entry's name begins as the entry does."""
        shared = 0
        with suppress(FileNotFoundError), open(entry.name, "rb") as file:
            for _, length, checksum in entry.extents:
                if layout.checksum(file.read(length)) != checksum:
                    break
                shared += length
        return shared

    def matches(self, entry: Entry) -> bool:
        return self.shared_length(entry) == entry.size == os.path.getsize(entry.name)

    def content(self, entry: Entry) -> bytes:
        return b"".join(map(self.read, entry.extents))


@contextmanager
def reading(path: str) -> Iterator[Reader]:
    with files.opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
        yield Reader(path, descriptor)
