"""What only happens to a large state: the copy in memory, threads, and checking on the way in."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from harness import PROGRAMS, ckptwrap, flip_byte, size, wait_until
from python_jobs import assert_resumes, paced
from test_htcondor import GOOD_AD

from ckptwrap.store.reader import reading
from ckptwrap.supervisor import headroom

pytestmark = pytest.mark.slow

MIB = 1 << 20
COUNTING = """
    import numpy, os
    field = numpy.random.default_rng(1).integers(2**62, size={mebibytes} << 17)
    crumbs = [numpy.full(3, n) for n in range(3000)]
    start = int(field.sum())
    for step in range(1, {steps} + 1):
        field += 1
        print(step, flush=True)
        if os.path.exists("../enough"):
            break
    assert (int(field.sum()) - start - step * len(field)) % 2**64 == 0
    assert all(each[2] == n for n, each in enumerate(crumbs))
"""


def counting(folder, mebibytes, steps, *options):
    return paced(folder, COUNTING.format(mebibytes=mebibytes, steps=steps), *options)


def memory(pid, key="VmHWM"):
    with open(f"/proc/{pid}/status") as file:
        return next((int(x.split()[1]) << 10 for x in file if x.startswith(key)), 0)


def in_sandbox(job, **attributes):
    lines = (f"{key} = {value}\n" for key, value in (GOOD_AD | attributes).items() if value)
    (job / ".job.ad").write_text("".join(lines))
    job.env["_CONDOR_JOB_AD"] = str(job / ".job.ad")
    return job


def end(job):
    (job / "../enough").touch()
    job.finish()
    assert "resuming" in job.stderr and "starting over" not in job.stderr


@pytest.mark.parametrize(("limit", "has_room"), [(2048, True), (600, False)])
def test_a_copy_is_made_only_if_the_slot_has_room(folder, limit, has_room):
    job = counting(folder, 300, 10**6, "--every", "0.1s")
    in_sandbox(job, SuccessCheckpointExitCode="", RequestMemory=limit, RequestCpus=1)
    pid = job.start().process.pid
    threads = []
    job.until(lambda: threads.append(len(os.listdir(f"/proc/{pid}/task"))) or job.commits() >= 5)
    assert memory(pid) > 300 * MIB if has_room else memory(pid) < 128 * MIB
    # One works, and one waits for it. A third is one that has just ended.
    assert threads.count(2) > 10 * sum(count > 2 for count in threads)
    job.until(lambda: memory(pid, "VmRSS") < 50 * MIB)
    job.evict(signal.SIGKILL)
    assert size(job.checkpoint) < 4.1 * 300 * MIB
    end(job)


def flushing(job):
    """Stops ckptwrap at a moment when it has let the script go, but has yet to commit."""
    supervisor = psutil.Process(job.process.pid)

    def is_caught():
        supervisor.suspend()
        wait_until(lambda: supervisor.status() == psutil.STATUS_STOPPED)
        if supervisor.num_threads() > 1 and memory(supervisor.pid, "VmRSS") > 200 * MIB:
            printed, give_up = size(job.out), time.monotonic() + 1
            while time.monotonic() < give_up:
                if size(job.out) > printed + 3:
                    return True
                time.sleep(0.01)
        supervisor.resume()
        return time.sleep(0.03)

    job.until(is_caught)
    return supervisor


def test_an_eviction_during_a_write_in_the_background_gets_a_save_of_its_own(folder):
    job = counting(folder, 300, 10**6, "--every", "0.1s", "--grace", "60s").start()
    supervisor = flushing(job)
    supervisor.terminate()
    supervisor.resume()
    assert job.wait() == 85
    end(job)
    assert job.stdout.split() == [str(n + 1) for n in range(len(job.stdout.split()))]


def test_a_script_that_grows_is_held_until_the_copy_is_written(folder):
    source = """
        import ckptwrap, numpy, os, time
        field = numpy.random.default_rng(1).random(400 << 17)
        ckptwrap.save_now()
        grown = []
        while len(grown) < 90:
            grown.append(numpy.ones(10 << 17))
            time.sleep(0.002)
        open("grown", "w").close()
        time.sleep(100)
    """
    job = paced(folder, source, "--lossy", "field", "--tolerance", "1e-9")
    job.env["SLURM_MEM_PER_NODE"] = "1450"
    supervisor = psutil.Process(job.start().process.pid)
    job.until(supervisor.children)
    processes, totals = [supervisor, *supervisor.children()], []

    def has_grown():
        totals.append(sum(memory(each.pid, "VmRSS") for each in processes))
        return (job / "grown").exists()

    job.until(has_grown)
    assert memory(supervisor.pid) > 400 * MIB and max(totals) < 1450 * MIB


def test_arrays_travel_by_socket_where_memory_is_off_limits(folder):
    guard = folder.with_name("no_peeking")
    subprocess.run(["cc", "-o", guard, PROGRAMS / "no_peeking.c"], check=True)
    job = counting(folder, 40, 8)
    job.words.insert(0, guard)
    assert_resumes(job, prints=(2, 2))


@pytest.mark.parametrize("stdin", [subprocess.DEVNULL, subprocess.PIPE])
def test_damage_to_a_large_array_falls_back(folder, stdin):
    job = counting(folder, 40, 8)
    assert job.evict_at(2) == job.evict_at(3) == 85
    with reading(job.checkpoint) as reader:
        buffers = reader.manifest(reader.header.newest).step.buffers
    flip_byte(job.checkpoint, max(buffers, key=lambda each: each.size).extents[-1].offset)
    assert job.run(stdin=stdin) == 0
    assert "falling back" in job.stderr and "".join(job.stdout.split()) == "12345345678"


def test_it_saves_under_tight_ulimits(folder):
    job = counting(folder, 100, 8)
    job.words[:0] = ["bash", "-c", 'ulimit -v 400000 -s 400000; exec "$@"', "-"]
    assert job.evict_at(2) == 85
    end(job)


def test_an_upload_leaves_out_a_large_fallback(folder):
    job = in_sandbox(counting(folder, 80, 10**6, "--every", "0.2s"), TransferOutput='"job.ckpt"')
    for _ in range(3):
        assert job.run() == 85
        assert size(job.checkpoint) < 82 * MIB
    assert ckptwrap("verify", job.checkpoint).returncode == 0
    with reading(job.checkpoint) as reader:
        history = reader.newest_readable()[1].history
    assert history.link_rate > 1e6 and history.disk_rate > 1e6
    end(job)


@pytest.mark.parametrize(
    ("membership", "folder_name", "names"),
    [
        ("0::/slot/job\n", "slot", ("memory.max", "memory.current", "")),
        (
            "4:memory:/slot/job\n0::/\n",
            "memory/slot",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ),
    ],
)
def test_a_control_group_above_the_job_limits_the_room(
    folder, monkeypatch, membership, folder_name, names
):
    (folder / "membership").write_text(membership)
    group = folder / folder_name
    (group / "job").mkdir(parents=True)
    (group / "job" / names[0]).write_text("max\n")
    (group / names[0]).write_text(f"{1000 * MIB}\n")
    (group / names[1]).write_text(f"{900 * MIB}\n")
    (group / "memory.stat").write_text(f"anon 1\n{names[2]}inactive_file {400 * MIB}\n")
    monkeypatch.setattr(headroom, "_CGROUPS", str(folder))
    monkeypatch.setattr(headroom, "_MEMBERSHIP", str(folder / "membership"))
    assert 250 * MIB < headroom.Headroom(0).room() <= 300 * MIB
