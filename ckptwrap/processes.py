"""The program's process tree: start it, hold it still, and leave none of it behind."""

import ctypes
import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_STOP_TIMEOUT = 2.0  # a process that is waiting in the kernel stops only when it comes out
_EXIT_CODE_FIELD = 49  # in /proc/PID/stat, counted from the state


def signal_when_readable(descriptor: int, number: int | None, group: int = 0) -> None:
    """Have the kernel itself signal a process group when `descriptor` has news; None ends that."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_ASYNC
    if number:
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, number)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_ASYNC if number else 0))


class ProcessTree:
    """One launch of the program, with all its descendants, even those that detach themselves."""

    def __init__(self, path: str, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self._environment = environment
        self._lifelines: list[int] = []
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._main = self._spawn(argv, path, stdin=None, stdout=None)
        self.pid = self._main.pid
        self.groups = {self.pid}
        self._known = [self.pid]
        self._held = False
        self._ever_caught = 0

    def _spawn(
        self, argv: Sequence[str], path: str, stdin: int | None, stdout: int | None, **extra: str
    ) -> subprocess.Popen[bytes]:
        # If ckptwrap is killed outright this pipe closes, and the kernel kills the new group.
        lifeline = os.pipe()
        self._lifelines += lifeline

        def tie_to_lifeline() -> None:
            for end in lifeline:
                signal_when_readable(end, signal.SIGKILL, os.getpid())

        return subprocess.Popen(
            argv,
            executable=path,
            env={**self._environment, **extra},
            stdin=stdin,
            stdout=stdout,
            close_fds=False,
            start_new_session=True,
            preexec_fn=tie_to_lifeline,
        )

    def start_helper(self, command: str) -> subprocess.Popen[bytes]:
        """Run a user's shell command beside the program. Its stdout goes to stderr."""
        argv = ["sh", "-c", command]
        helper = self._spawn(argv, "/bin/sh", subprocess.DEVNULL, 2, CKPTWRAP_PID=str(self.pid))
        self._helpers.append(helper)
        return helper

    def end_helper(self, helper: subprocess.Popen[bytes]) -> None:
        """Kill what is left of a helper."""
        index = self._helpers.index(helper)
        for end in self._lifelines[2 * index + 2 : 2 * index + 4]:
            os.close(end)
        del self._helpers[index], self._lifelines[2 * index + 2 : 2 * index + 4]
        helper.wait()

    def poll(self) -> int | None:
        """The program's exit status once it has ended; negative for a signal."""
        ours = {each.pid: each for each in (self._main, *self._helpers)}
        with suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in ours:
                    ours.pop(ended.si_pid).wait()
                else:
                    os.waitpid(ended.si_pid, 0)
        return self._main.returncode

    def _members(self) -> list[int]:
        helpers = {helper.pid for helper in self._helpers}
        members = []
        for process in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) not in helpers:
                    members.append(process.pid)
        return members

    def send(self, number: int) -> None:
        """Signal the program's own process group."""
        _signal_all([-self.pid], number)

    def send_to_catchers(self, number: int) -> bool:
        """Signal the topmost processes that handle the signal. False if none does yet."""
        catchers = {pid for pid in self._members() if _handled_signals(pid) >> (number - 1) & 1}
        for pid in catchers:
            with suppress(psutil.Error):
                if catchers.isdisjoint(parent.pid for parent in psutil.Process(pid).parents()):
                    _signal_all([pid], number)
        return bool(catchers)

    def note_handlers(self) -> None:
        """Call this while the program runs: some, like Python, drop their handlers as they exit."""
        self._ever_caught |= _handled_signals(self.pid)

    def may_catch(self, number: int) -> bool:
        """Whether the program could turn this signal into an ordinary exit."""
        self.note_handlers()
        return self.poll() is not None or bool(self._ever_caught >> (number - 1) & 1)

    def pause(self) -> None:
        """Quickly stop the process groups that are known."""
        self._held = True
        _signal_all((-group for group in self.groups), signal.SIGSTOP)
        _await_stop(self._known)

    def freeze(self) -> bool:
        """Stop every process. False if one has just died badly, perhaps in mid-write."""
        self.pause()
        stopped: set[int] = set()
        while newcomers := set(self._members()) - stopped:
            _signal_all(newcomers, signal.SIGSTOP)
            _await_stop(newcomers)
            stopped |= newcomers
        self._known = sorted(stopped)
        fields = [each for pid in stopped if (each := _stat(f"/proc/{pid}"))]
        self.groups = {self.pid, *(int(each[2]) for each in fields)}
        return not any(each[0] == "Z" and int(each[_EXIT_CODE_FIELD]) for each in fields)

    def thaw(self) -> None:
        if self._held:
            self._held = False
            _signal_all((-group for group in self.groups), signal.SIGCONT)

    def files_being_written(self) -> set[str]:
        """The real paths that any process has open for writing."""
        paths: set[str] = set()
        for pid in self._known if self._held else self._members():
            with suppress(psutil.NoSuchProcess):
                open_files = psutil.Process(pid).open_files()
                paths.update(each.path for each in open_files if each.flags & os.O_ACCMODE)
        return paths

    def kill(self) -> None:
        """End every process, and wait until they are gone."""
        for end in self._lifelines:
            os.close(end)
        self._lifelines.clear()
        while self._has_children():
            _signal_all((each.pid for each in psutil.Process().children(True)), signal.SIGKILL)
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)

    def _has_children(self) -> bool:
        self.poll()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True


def _signal_all(targets: Iterable[int], number: int) -> None:
    for target in targets:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)


def _stat(folder: str) -> list[str]:
    """The fields of a task's stat file from its state on, or none if it has gone."""
    try:
        with open(f"{folder}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def _thread_states(pid: int) -> Iterator[str]:
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            yield from _stat(f"/proc/{pid}/task/{thread}")[:1]


def _await_stop(pids: Iterable[int]) -> None:
    give_up = time.monotonic() + _STOP_TIMEOUT
    for pid in pids:
        while set(_thread_states(pid)) - set("TtZX") and time.monotonic() < give_up:
            if _waits_for_vfork(pid):
                break
            time.sleep(0.0001)


def _waits_for_vfork(pid: int) -> bool:
    """A parent in vfork cannot stop while its child is stopped, but it cannot run either."""
    try:
        with open(f"/proc/{pid}/wchan") as file:
            return any(map(file.read().__contains__, ("vfork", "kernel_clone", "do_fork")))
    except OSError:
        return False


def _handled_signals(pid: int) -> int:
    """The mask of the signals that a process catches, or blocks in order to wait for them."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            masks = dict(line.split() for line in file if line.startswith((b"SigCgt", b"SigBlk")))
    except (FileNotFoundError, ProcessLookupError):
        return 0
    blocked = int(masks[b"SigBlk:"], 16)
    # Shells and libc block every signal for a moment around a fork, which is not waiting for one.
    return int(masks[b"SigCgt:"], 16) | (blocked if blocked.bit_count() < 16 else 0)
