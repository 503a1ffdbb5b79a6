"""Leaving before the slot's time is up."""

import time
from contextlib import suppress

import pytest
from harness import Job, wait_until
from test_htcondor import Sandboxed
from test_pool import CHECKPOINTING, COUNTER, is_consecutive, status, submit_script, text

STEPS = """[ -f state ] && read n < state || n=0
while [ $n -lt 150 ]; do n=$((n + 1)); echo $n >> log; echo $n > state; sleep 0.02; done"""
COMES_BACK = "ExitCode =!= 86"


def test_a_job_longer_than_the_limit_finishes_in_several_runs(folder):
    options = "--max-runtime", "1s", "--state", "state", "--output", "log"
    job = Job(folder, *options, "--", "sh", "-c", STEPS)
    runs = 1
    while job.run() == 85:
        runs += 1
        job.move()
    assert job.process.returncode == 0 and runs >= 3 and "the time is up" in job.stderr
    assert (job / "log").read_text().split() == [str(n + 1) for n in range(150)]
    assert job.status()["evictions"] == 0


def test_a_job_does_not_leave_until_it_has_got_further(folder):
    program = "sleep 1; echo 1 > state; sleep 100"
    job = Job(folder, "--max-runtime", "0.2s", "--state", "state", "--", "sh", "-c", program)
    assert job.run() == 85 and job.commits() == 1


def test_a_job_that_nothing_protects_runs_on(folder):
    job = Job(folder, "--max-runtime", "0.1s", "--", "sleep", "0.5")
    job.finish()
    assert "--max-runtime is ignored" in job.stderr


def test_a_job_that_would_not_come_back_is_refused(folder):
    job = Sandboxed(folder, "--max-runtime", "1h")
    assert job.run() == 125 and "on_exit_remove = ExitCode =!= 86" in job.stderr


def test_the_limit_counts_from_the_start_of_the_slot_across_restarts(folder):
    began = int(time.time()) - 93
    options = "--max-runtime", "100s", "--every", "0.3s"
    job = Sandboxed(folder, *options, OnExitRemove=COMES_BACK, JobCurrentStartDate=began)
    statuses = [job.run() for _ in range(3)]
    assert statuses[0] == 85 and statuses[-1] == 86
    job.move().ad["JobCurrentStartDate"] = int(time.time())
    job.complete()


class InGlidein(Sandboxed):
    def start(self):
        (self / ".machine.ad").write_text(f"GLIDEIN_ToDie = {time.time() + 2}\n")
        self.words[:0] = ["env", f"_CONDOR_MACHINE_AD={self / '.machine.ad'}"]
        return super().start()


@pytest.mark.parametrize("comes_back", [True, False])
def test_the_end_of_a_glidein_needs_no_option(folder, comes_back):
    job = InGlidein(folder, "--every", "1h", OnExitRemove=comes_back and COMES_BACK)
    if comes_back:
        assert (job.run(), job.run()) == (85, 86)
    else:
        job.start().until(lambda: job.said("runs on"))
        assert job.commits() == 1 and job.evict() == 85
    job.ad["JobCurrentStartDate"] = int(time.time())
    job.complete()


@pytest.mark.pool
@pytest.mark.xdist_group("pool")
def test_on_the_pool_it_comes_back_in_new_slots_and_shows_its_progress(pool, home):
    lines = f"{CHECKPOINTING}on_exit_remove = {COMES_BACK}"
    job = submit_script(pool, home, COUNTER, lines, "--max-runtime 4s --state state")
    job.until(lambda: job.starts >= 3)
    shown = pool.call("condor_q", job.id, "-af", "ChirpCkptwrapSaved", "ChirpCkptwrapProgress")
    saved, progress = shown.split(maxsplit=1)
    assert time.time() - 60 < int(saved) <= time.time() and progress.startswith("the state of")

    def stop():
        if text(job.sandbox() / "counts.txt"):
            with suppress(FileNotFoundError):
                (job.sandbox() / "stop").touch()
        return job.events("005 ")

    wait_until(stop)
    assert job.finish() == 0 and is_consecutive(job / "counts.txt")
    assert is_consecutive(job / "job.out") and (job / "early.txt").exists()
    assert status(job / "job.ckpt")["resumes"] >= 2
