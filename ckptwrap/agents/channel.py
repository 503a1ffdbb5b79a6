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
