"""The bytes of the two headers and of a manifest."""

import enum
import json
import struct
import zlib
from typing import NamedTuple

import msgspec
import xxhash

from ckptwrap.messages import Refusal
from ckptwrap.store.records import Extent, Manifest

MAGIC = b"ckptwrap"
VERSION = 2
HEADER_OFFSETS = (0, 4096)  # a disk sector apart, so that one torn write cannot hit both
HEADER_BYTES = 128
DATA_OFFSET = HEADER_OFFSETS[1] + HEADER_BYTES
MOST_CHUNK_BYTES = 4 << 20
MAX_MANIFEST_BYTES = 1 << 29
NOWHERE = Extent(0, 0, 0)

checksum = xxhash.xxh3_64_intdigest

_FIELDS = struct.Struct("<8sII11Q16x")


class Damage(Exception):
    """Part of the checkpoint is missing, or fails its checksum."""


class Flags(enum.IntFlag):
    """What must be known even when no manifest can be read."""

    HAD_FILES = 1  # some of the job's declared files were there before it started
    CHANGED_INPUTS = 2
    FINISHED = 4


class Header(NamedTuple):
    flags: Flags = Flags(0)
    sequence: int = 0
    end: int = DATA_OFFSET
    newest: Extent = NOWHERE
    previous: Extent = NOWHERE
    origin: Extent = NOWHERE

    def generations(self) -> list[Extent]:
        """Where each manifest lies, newest first."""
        places = dict.fromkeys((self.newest, self.previous, self.origin))
        return [place for place in places if place != NOWHERE]


def encode_header(header: Header) -> bytes:
    places = (*header.newest[:3], *header.previous[:3], *header.origin[:3])
    body = _FIELDS.pack(MAGIC, VERSION, header.flags, header.sequence, header.end, *places)
    return body + checksum(body).to_bytes(8, "little")


def decode_header(data: bytes) -> Header | None:
    """None if the header is damaged."""
    body, stored = data[: _FIELDS.size], data[_FIELDS.size :]
    if not body.startswith(MAGIC) or stored != checksum(body).to_bytes(8, "little"):
        return None
    _, version, flags, sequence, end, *numbers = _FIELDS.unpack(body)
    if version > VERSION:  # each format so far only adds to the one before
        raise Refusal(f"the checkpoint has format {version}; open it with a newer ckptwrap")
    places = map(Extent, numbers[::3], numbers[1::3], numbers[2::3])
    return Header(Flags(flags), sequence, end, *places)


def encode_manifest(manifest: Manifest) -> bytes:
    # The standard encoder escapes file names that are not valid UTF-8; msgspec's refuses them.
    text = json.dumps(msgspec.to_builtins(manifest), separators=(",", ":"))
    return zlib.compress(text.encode(), 1)


def decode_manifest(data: memoryview) -> Manifest:
    try:
        text = zlib.decompressobj().decompress(data, MAX_MANIFEST_BYTES)
        return msgspec.convert(json.loads(text), Manifest)
    except (zlib.error, ValueError, RecursionError) as error:
        raise Damage(f"its list of contents is not valid ({error})") from None
