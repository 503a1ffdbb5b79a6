"""Spreads work on bulk data over the slot's CPUs, while the main thread keeps watch."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from ckptwrap import files

Task = TypeVar("Task")

_MOST_THREADS = 4  # more only compete for the memory bus and the disk
_LEAST_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 16 << 10  # with smaller chunks, threads only fight over the interpreter
_STACK_BYTES = 2 << 20
PULSE_SECONDS = 0.02


class Crew:
    def __init__(self, cpus: int = 0) -> None:
        """`cpus` is what a scheduler has granted, if any has."""
        self.size = min(len(os.sched_getaffinity(0)), cpus or _MOST_THREADS, _MOST_THREADS)
        self.pulse: Callable[[], None] = lambda: None  # called often; it may raise to end the work

    def run(
        self,
        worker: Callable[[Iterator[Task]], None],
        tasks: Sequence[Task],
        chunk_sizes: Sequence[int],
        threads: int = 0,
    ) -> None:
        """Workers share the tasks, which concern chunks of those sizes. None outlives the call."""
        total = sum(chunk_sizes)
        if total < _LEAST_BYTES:
            worker(self._pulsing(tasks))
            return
        wanted = threads or self.size if total >= _LEAST_CHUNK_BYTES * len(chunk_sizes) else 1
        queue = list(tasks)
        shared = iter(queue)
        errors: list[BaseException] = []

        def work() -> None:
            try:
                worker(shared)
            except BaseException as error:
                errors.append(error)
                queue.clear()

        started = []
        threading.stack_size(_STACK_BYTES)  # or each would take all of ulimit -s out of ulimit -v
        with suppress(RuntimeError):  # the job may be allowed no more threads
            for thread in (threading.Thread(target=work) for _ in range(wanted)):
                thread.start()
                started.append(thread)
        try:
            for thread in started:
                while thread.is_alive():
                    self.pulse()
                    thread.join(PULSE_SECONDS)
        finally:
            queue.clear()
            for thread in started:
                thread.join()
        if errors:
            raise errors[0]
        if not started:
            worker(self._pulsing(tasks))
        with suppress(AttributeError):  # glibc would keep what the threads have freed
            files.libc().malloc_trim(0)

    def _pulsing(self, tasks: Sequence[Task]) -> Iterator[Task]:
        for task in tasks:
            self.pulse()
            yield task
