"""Zstandard, with a limit on what a damaged or crafted frame can unpack to."""

import threading

import zstandard

_own = threading.local()


def pack(data: bytes | memoryview) -> bytes:
    if not hasattr(_own, "compressor"):
        _own.compressor = zstandard.ZstdCompressor(level=1)
    packed: bytes = _own.compressor.compress(data)
    return packed


def unpack(data: bytes | memoryview, size: int) -> bytes:
    try:
        if zstandard.frame_content_size(data) != size:
            raise ValueError("it has the wrong size")
        return zstandard.ZstdDecompressor().decompress(data)
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
