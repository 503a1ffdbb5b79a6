"""The bundle's shell script stays as ckptwrap's parent. This is our side of that arrangement."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1


def report_ready() -> None:
    """Tell the script that our handlers are set, so that it passes on the signals it has held."""
    if launcher := os.environ.get("CKPTWRAP_LAUNCHER"):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != int(launcher):  # it was killed before we could ask to die with it
            signal.raise_signal(signal.SIGKILL)
        os.kill(int(launcher), signal.SIGALRM)
