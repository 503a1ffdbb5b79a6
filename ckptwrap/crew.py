"""Spreads work on bulk data over the slot's CPUs, while the main thread keeps watch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from ckptwrap import files

Task = TypeVar("Task")

_MOST_THREADS = 4  # more only compete for the memory bus and the disk
_LEAST_BYTES = 8 << 20
_LEAST_CHUNK_BYTES = 16 << 10  # with smaller chunks, threads only fight over the interpreter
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
        from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

        threads = threads or self.size if total >= _LEAST_CHUNK_BYTES * len(chunk_sizes) else 1
        queue = list(tasks)
        shared = iter(queue)
        with ThreadPoolExecutor(threads) as pool:
            try:
                working = {pool.submit(worker, shared) for _ in range(threads)}
                while working:
                    self.pulse()
                    done, working = wait(working, PULSE_SECONDS, FIRST_EXCEPTION)
                    for each in done:
                        each.result()
            finally:
                queue.clear()
        with suppress(AttributeError):  # glibc would keep what the threads have freed
            files.libc().malloc_trim(0)

    def _pulsing(self, tasks: Sequence[Task]) -> Iterator[Task]:
        for task in tasks:
            self.pulse()
            yield task
