"""What every benchmark shares."""

import json
import mmap
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

TOP = Path(__file__).parent.parent
CKPTWRAP = str(Path(sys.executable).with_name("ckptwrap"))
RUN = CKPTWRAP, "run", "--checkpoint", "job.ckpt"


def seconds(command, status=0, **settings):
    started = time.perf_counter()
    result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, **settings)
    assert result.returncode == status, result.stderr
    return time.perf_counter() - started


def medians(rounds, *timers):
    """The timers take turns, after one round to warm up. Each gives a number, or several."""
    results = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    return [_median(column) for column in zip(*results, strict=True)]


def _median(column):
    if isinstance(column[0], tuple):
        return tuple(map(statistics.median, zip(*column, strict=True)))
    return statistics.median(column)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def clear(*names):
    """The disk is then at rest, so that one side does not pay for the other's writes."""
    subprocess.run(["rm", "-rf", *names], check=True)
    os.sync()


def warm(gibibytes):
    """A virtual machine gives up idle memory, and whoever touches it next pays a second per GiB."""
    with mmap.mmap(-1, gibibytes << 30, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def status(checkpoint="job.ckpt"):
    return json.loads(subprocess.check_output([CKPTWRAP, "status", "--json", checkpoint]))


def durably(statement):
    return f"with open('peer', 'wb') as file: {statement}; file.flush(); os.fsync(file)"


def slot_environment(**job):
    """This folder as the sandbox of an HTCondor job with these attributes. No pool takes part."""
    job = {"GlobalJobId": '"benchmark#1.0"', "ShouldTransferFiles": '"YES"'} | job
    job["WhenToTransferOutput"] = '"ON_EXIT_OR_EVICT"'
    Path(".job.ad").write_text("".join(f"{name} = {value}\n" for name, value in job.items()))
    return os.environ | {"_CONDOR_JOB_AD": os.path.abspath(".job.ad")}
