"""Sets attributes of the job in the queue, through the starter on this node."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress

_PATIENCE_SECONDS = 0.5


def publish(attributes: Mapping[str, str | int]) -> None:
    """The starter passes them on with its next report. Where it will not, nothing is lost."""
    with suppress(OSError, ValueError, KeyError):
        with open(os.environ["_CONDOR_CHIRP_CONFIG"]) as file:
            host, port, cookie = file.read().split()
        requests = [f"cookie {cookie}"]
        requests += (f"set_job_attr_delayed {name} {_word(x)}" for name, x in attributes.items())
        address = host.encode(), int(port)  # as bytes, it needs no codec for host names
        with socket.create_connection(address, _PATIENCE_SECONDS) as connection:  # type: ignore[arg-type]
            for request in requests:
                connection.sendall(f"{request}\n".encode())
                connection.recv(64)


def _word(value: str | int) -> str:
    """A ClassAd literal, as one word of the protocol."""
    if isinstance(value, int):
        return str(value)
    plain = re.sub(r"[^\w .,:+-]", "?", value[:200], flags=re.ASCII)
    return '"' + plain.replace(" ", "\\ ") + '"'
