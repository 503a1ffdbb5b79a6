"""Messages between an agent and its driver: tuples of plain values, and then raw bytes."""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LENGTH_BYTES = 8
_MARSHAL_VERSION = 4  # which every supported Python reads


class Channel:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def send(self, *message: Any) -> None:
        data = marshal.dumps(message, _MARSHAL_VERSION)
        self.connection.sendall(len(data).to_bytes(_LENGTH_BYTES, "little") + data)

    def receive(self) -> Any:
        return marshal.loads(self.read(int.from_bytes(self.read(_LENGTH_BYTES), "little")))

    def read(self, length: int) -> bytearray:
        data = bytearray(length)
        self.read_into(memoryview(data))
        return data

    def read_into(self, view: memoryview) -> None:
        while view:
            count = self.connection.recv_into(view)
            if not count:
                raise ConnectionError("the script has ended")
            view = view[count:]

    def lend_memory(self) -> Any:
        """Serves a driver that cannot reach our memory itself. Returns its next other message."""
        while (request := self.receive())[0] in ("read", "write"):
            move = self.connection.sendall if request[0] == "read" else self.read_into
            for each in request[1]:
                move(span(*each))
        return request


def span(address: int, length: int) -> memoryview:
    """Memory that someone else keeps alive."""
    import ctypes

    return memoryview((ctypes.c_ubyte * length).from_address(address)).cast("B")


def region(data: bytearray | memoryview) -> tuple[int, int]:
    """Where writable bytes lie, and how many they are."""
    import ctypes

    return ctypes.addressof((ctypes.c_char * 0).from_buffer(data)), len(data)
