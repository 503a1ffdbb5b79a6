"""Has a real pool write the logs in tests/data/logs again, one for each cause. Needs root.

.venv/bin/python tests/make_logs.py [NAME...]
"""

import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pool as pools
from harness import ckptwrap, wait_until
from pool import Pool, PoolJob

LOGS = Path(__file__).parent / "data/logs"
PROMPT = (
    *("STARTER_INITIAL_UPDATE_INTERVAL", "STARTER_UPDATE_INTERVAL", "POLLING_INTERVAL"),
    *("SHADOW_QUEUE_UPDATE_INTERVAL", "PERIODIC_EXPR_INTERVAL"),
)
pools.SETTINGS.update(dict.fromkeys(PROMPT, "1"), NUM_CPUS="12", MEMORY="16000")
# The disk is stated, since a slot's share of the real one would show in the logs.
pools.SETTINGS.update(DISK="8000000")
pools.SETTINGS["PREEMPT"] = """TARGET.Unwelcome =?= true && Activity == "Busy" \\
    && time() - EnteredCurrentActivity > 2
use POLICY : Hold_If_Memory_Exceeded
use POLICY : Hold_If_Disk_Exceeded"""
AT_EVICTION = "when_to_transfer_output = ON_EXIT_OR_EVICT\n"
ON_85 = "checkpoint_exit_code = 85\ntransfer_checkpoint_files = state\n"
WRAPPED = (
    "executable = ckptwrap\ntransfer_input_files = work.sh\nrequest_disk = 400MB\n"
    f"{AT_EVICTION}checkpoint_exit_code = 85\ntransfer_checkpoint_files = job.ckpt\n"
)
# A second log of the same job. DAGMan asks for one with only these events.
TWIN = "dagman_log = twin.log\n"
DAG_EVENTS = "0,1,2,4,5,7,8,9,10,11,12,13,16,17,24,27,35,36"
# Counts the seconds in `state` until `stop` appears, and runs the given line after each.
COUNT = """count=0
[ -f state ] && read count < state
touch begun
until [ -f stop ]; do
    sleep 1
    count=$((count + 1))
    echo $count > state
    {}
done
"""
COUNTS = COUNT.format("echo $count")
EVERY_THIRD = COUNT.format("[ $((count % 3)) != 0 ] || exit 85")
FILL_MEMORY = "text=$(head -c 160000000 /dev/zero | tr '\\0' x)\nsleep 12\n"


def wrapped(options, program="work.sh"):
    return f"{WRAPPED}arguments = run {options} -- {program}\n"


def works(job, seconds=4):
    """These logs are to show time passing, so here a fixed wait is the point."""
    job.until(lambda: (job.sandbox() / "begun").exists())
    time.sleep(seconds)


def stop(job):
    """Again and again, since a resume removes the files that came after the checkpoint."""

    def has_ended():
        with suppress(FileNotFoundError):
            (job.sandbox() / "stop").touch()
        return "Total" in job.log()

    wait_until(has_ended)


def evicted(*ways, seconds=4):
    def story(job):
        for way in ways:
            works(job, seconds)
            way(job)
        works(job, seconds)
        stop(job)

    return story


def until(code, count=1):
    return lambda job: wait_until(lambda: job.events(code) >= count)


def logs(words):
    return lambda job: wait_until(lambda: words in job.log())


def hold_and_release(job):
    works(job)
    job.pool.call("condor_hold", job.id)
    until("012 ")(job)
    time.sleep(2)
    job.pool.call("condor_release", job.id)
    until("001 ", 2)(job)
    time.sleep(4)
    stop(job)


def removed(job):
    works(job)
    job.remove()
    until("009 ")(job)


def vacate_once(job):
    """Without reading the log, whose form PoolJob may not know."""
    sandbox = job.sandbox()
    job.pool.call("condor_vacate_job", job.id)
    wait_until(lambda: not sandbox.exists())


def held_at_eviction(job):
    works(job)
    job.pool.call("condor_vacate_job", job.id)
    until("012 ")(job)


VACATE, CRASH = PoolJob.vacate, PoolJob.kill_starter
THREE_VACATES = evicted(VACATE, VACATE, VACATE)
ENDS, IS_HELD = until("005 "), until("012 ")
# name: the script, the submit lines, and what befalls the job
JOBS = {
    "uneventful": ("sleep 3", "", ENDS),
    "starts-over": (COUNTS, "", THREE_VACATES),
    "starts-over-after-crash": (COUNTS, "", evicted(CRASH)),
    "saves-at-eviction": (COUNTS, AT_EVICTION, THREE_VACATES),
    "sends-nothing-at-eviction": (
        "mkdir saves; cd saves; touch ../begun\nuntil [ -f ../stop ]; do sleep 1; done",
        AT_EVICTION,
        THREE_VACATES,
    ),
    "saves-by-exit-85": (EVERY_THIRD, ON_85, evicted(VACATE, VACATE, seconds=8)),
    "exit-85-not-declared": (EVERY_THIRD, "", ENDS),
    "wrapped": (
        COUNTS,
        f'{wrapped("--every 3s --state state")}{TWIN}+DAGManNodesMask = "{DAG_EVENTS}"',
        evicted(VACATE, VACATE, VACATE, seconds=8),
    ),
    "wrapped-long-timer": (COUNTS, wrapped("--every 1h --state state"), THREE_VACATES),
    "wrapped-crash-before-any-save": (COUNTS, wrapped("--state state"), evicted(CRASH)),
    "wrapped-crash": (COUNTS, wrapped("--every 4s --state state"), evicted(CRASH, seconds=11)),
    "wrapped-held-and-released": (COUNTS, wrapped("--state state"), hold_and_release),
    "wrapped-refused": (COUNTS, wrapped("--every never-ever"), ENDS),
    "wrapped-no-program": ("", wrapped("", "sander"), ENDS),
    "wrapped-time-limit": (
        COUNTS,
        wrapped("--max-runtime 12s --state state") + "on_exit_remove = ExitCode =!= 86",
        lambda job: (until("001 ", 4)(job), stop(job)),
    ),
    "flips-failing": ("exec ./absent", "on_exit_remove = ExitCode == 0", until("004 ", 4)),
    "flips-retries": ("sleep 1; exit 1", "max_retries = 3", ENDS),
    "flips-preempted": (COUNTS, "+Unwelcome = true", until("004 ", 4)),
    "flips-vacated": (COUNTS, "periodic_vacate = JobStatus == 2", until("004 ", 4)),
    "flips-crashing-starter": (COUNTS, "", evicted(CRASH, CRASH, CRASH, seconds=0)),
    "held-memory": (FILL_MEMORY, "request_memory = 32", IS_HELD),
    "held-memory-then-raised": (
        FILL_MEMORY,
        "request_memory = ifThenElse(NumHolds > 0 =?= true, 512, 32)\nperiodic_release = true",
        ENDS,
    ),
    "held-disk": ("head -c 60000000 /dev/zero > big; sleep 100", "request_disk = 10MB", IS_HELD),
    "held-missing-input": ("", "transfer_input_files = w06.prmtop", IS_HELD),
    "held-missing-output": ("sleep 2", "transfer_output_files = w06.restrt", IS_HELD),
    "held-missing-output-at-eviction": (
        COUNTS,
        f"{AT_EVICTION}transfer_output_files = w06.restrt",
        held_at_eviction,
    ),
    "held-missing-program": ("", "executable = /opt/sander\ntransfer_executable = false", IS_HELD),
    "held-missing-interpreter": ("#!/usr/bin/python3\n", "", IS_HELD),
    "held-time-limit": (COUNTS, "allowed_execute_duration = 4", IS_HELD),
    "held-missing-folder": (
        "touch out",
        """transfer_output_remaps = "out = /absent/out" """,
        IS_HELD,
    ),
    "held-by-policy": ("exit 3", "on_exit_hold = ExitCode != 0", IS_HELD),
    "killed": ("sleep 1; kill -SEGV $$", "", ENDS),
    "xml": (EVERY_THIRD, f"{ON_85}log_xml = true", evicted(vacate_once, seconds=5)),
    "json": (EVERY_THIRD, f"{ON_85}+UserLogUseXML = 2", evicted(vacate_once, seconds=5)),
    "xml-held": ("", "log_xml = true\ntransfer_input_files = R&D.dat", logs("JobHeldEvent")),
    "json-retries": ("exit 1", "+UserLogUseXML = 2\nmax_retries = 2", logs("JobTerminatedEvent")),
    "shared-disk": (
        "cd $_CONDOR_SCRATCH_DIR; touch begun; until [ -f stop ]; do sleep 1; done",
        "should_transfer_files = NO",
        evicted(VACATE),
    ),
    "removed": (COUNTS, "", removed),
    "running": (EVERY_THIRD, ON_85, lambda job: works(job, 8)),
}
# Forms that only the pool's settings can ask for.
FORMS = {"no-year": "LEGACY", "utc": "ISO_DATE UTC SUB_SECOND"}


def prepare(pool, name, script, lines):
    folder = pool.new_folder(name)
    (folder / "work.sh").write_text(script if script.startswith("#!") else f"#!/bin/sh\n{script}")
    (folder / "work.sh").chmod(0o755)
    (folder / "job.sub").write_text(
        "executable = work.sh\nshould_transfer_files = YES\nlog = job.log\noutput = job.out\n"
        f"error = job.err\nrequest_memory = 256\nrequest_disk = 20MB\n{lines}\nqueue\n"
    )
    if "ckptwrap" in lines:
        shutil.copy(pool.state / "ckptwrap", folder)
    return folder


def make(pool, name, script, lines, story):
    job = PoolJob(pool, prepare(pool, name, script, lines))
    try:
        story(job)
    finally:  # a story that went wrong is best told by its log
        shutil.copy(job / "job.log", LOGS / f"{name}.log")
    if TWIN in lines:
        shutil.copy(job / "twin.log", LOGS / f"{name}-twin.log")
    job.remove()


def make_dag(pool):
    folder = prepare(pool, "dag", "sleep 2; [ $1 != 0 ]", "arguments = $(try)")
    (folder / "two.dag").write_text(
        'JOB heat job.sub\nVARS heat try="$(RETRY)"\nRETRY heat 1\nSCRIPT POST heat /bin/test '
        '$RETURN = 0\nJOB cool job.sub\nVARS cool try="1"\nPARENT heat CHILD cool\n'
    )
    shutil.chown(folder, pools.USER, pools.USER)
    pool.call("condor_submit_dag", "two.dag", folder="/home/dag", user=pools.USER)
    wait_until(lambda: "Job terminated" in (folder / "two.dag.dagman.log").read_text(), 120)
    shutil.copy(folder / "two.dag.nodes.log", LOGS / "dag-nodes.log")


@contextmanager
def new_pool():
    with tempfile.TemporaryDirectory() as state:
        pool = Pool(Path(state))
        try:
            yield pool
        finally:
            pool.stop()


def main(wanted):
    LOGS.mkdir(exist_ok=True)
    with new_pool() as pool, ThreadPoolExecutor(10) as crew:
        if any(name.startswith("wrapped") for name in wanted):
            assert ckptwrap("bundle", "-o", pool.state / "ckptwrap").returncode == 0
        tasks = [crew.submit(make, pool, name, *JOBS[name]) for name in JOBS if name in wanted]
        if "dag-nodes" in wanted:
            tasks.append(crew.submit(make_dag, pool))
    for task in tasks:
        task.result()
    for name in wanted & FORMS.keys():
        pools.SETTINGS["DEFAULT_USERLOG_FORMAT_OPTIONS"] = FORMS[name]
        with new_pool() as pool:
            make(pool, name, COUNTS, "", evicted(vacate_once))


if __name__ == "__main__":
    main(set(sys.argv[1:]) or {*JOBS, *FORMS, "dag-nodes"})
