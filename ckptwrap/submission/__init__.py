"""The submit side: reading, checking and rewriting submit files; job logs; the spool."""

import os

from ckptwrap.messages import Refusal


def require_bindings() -> None:
    if "CKPTWRAP_LAUNCHER" in os.environ:
        raise Refusal(
            "this ckptwrap is a bundle for the nodes, and cannot read HTCondor's files. Use the "
            "ckptwrap that pip installed, or bin/ckptwrap in a clone"
        )
