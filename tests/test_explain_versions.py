"""Logs that the test pool's HTCondor cannot write. Their forms are those in the source of
HTCondor 6.8, 7.0, 7.8, 8.4, 8.8 and 25."""

import pytest
import test_explain
from test_explain import causes

explain = test_explain.explain

HOUR = 3600
CPU = (
    "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run Remote Usage\n"
    "\t\tUsr 0 00:00:00, Sys 0 00:00:00  -  Run Local Usage\n"
)
SUBMITTED = 0, "Job submitted from host: <10.0.0.1:32773>\n"
EXECUTING = 1, "Job executing on host: <10.0.0.2:32779>\n"
CHECKPOINTED = 3, f"Job was checkpointed.\n{CPU}"
RELEASED = 13, "Job was released.\n\tvia condor_release (by user ada)\n"
UPLOADED = 40, "Finished transferring output files\n"
NO_FILE = "(errno 2) No such file or directory"
INPUT_ERROR = (
    "Error from starter on vm1@node7: SHADOW at 10.0.0.1 failed to send file(s) to "
    f"<10.0.0.2:4021>: error reading from /home/ada/my run/memory.dat: {NO_FILE}; STARTER "
    "failed to receive file(s) from <10.0.0.1:3310>"
)
OUTPUT_ERROR = (
    "Error from slot1@node7: STARTER at 10.0.0.2 failed to send file(s) to <10.0.0.1:3310>: "
    f"error reading from /scratch/execute/dir_812/w06.restrt: {NO_FILE}; SHADOW failed to receive"
)


def moved(sent):
    return f"\t{sent}  -  Run Bytes Sent By Job\n\t5000  -  Run Bytes Received By Job\n"


def evicted(verdict="(0) Job was not checkpointed.", sent=0, codes="", more=""):
    return 4, f"Job was evicted.{codes}\n\t{verdict}\n{CPU}{moved(sent)}{more}"


def ended(status=0, more=""):
    return 5, f"Job terminated.\n\t(1) Normal termination (return value {status})\n{CPU}{more}"


def exception(message):
    return 7, f"Shadow exception!\n\t{message}\n{moved(0)}"


def held(reason, codes=""):
    return 12, f"Job was held.\n\t{reason}\n" + (codes and f"\t{codes}\n")


@pytest.fixture
def tell(explain, tmp_path):
    """Events come an hour apart, or at the time that stands before them."""

    def jobs(*story):
        lines, stamp = [], None
        for each in story:
            if isinstance(each, str):
                stamp = each
                continue
            stamp = stamp or f"05/17 {len(lines):02}:00:00"
            lines.append(f"{each[0]:03} (4711.002.000) {stamp} {each[1]}...\n")
            stamp = None
        (tmp_path / "old.log").write_text("".join(lines))
        found = explain(tmp_path / "old.log")
        assert not explain.stderr
        return found if len(found) > 1 else found[0]

    return jobs


def hours(job):
    return [job[f"{fate}_seconds"] / HOUR for fate in ("kept", "lost", "unknown")]


@pytest.mark.parametrize(
    ("start", "eviction", "lost"),
    [
        ("12/31 20:00:00", "01/01 02:00:00", 6),
        ("02/28 12:00:00", "02/29 12:00:00", 24),
        ("02/29 12:00:00", "03/01 12:00:00", 24),
        ("12/31 00:00:00", "02/29 00:00:00", 60 * 24),
        ("12/31 20:00:00", "2020-01-01 02:00:00", 6),  # the pool was upgraded
        ("2024-02-28 12:00:00", "2024-03-01 12:00:00", 48),
        ("10/31 01:50:00", "10/31 01:10:00", 0),  # clocks were set back
        ("01/01 00:00:01", "12/31 23:59:59", 0),  # written out of order
    ],
)
def test_dates_without_a_year(tell, start, eviction, lost):
    job = tell(start, SUBMITTED, start, EXECUTING, eviction, evicted(), eviction, EXECUTING)
    assert hours(job) == [0, lost, 0] and causes(job) == ["starts-over"]


def test_a_job_that_starts_over_for_hours_is_not_said_to_flip(tell):
    job = tell(SUBMITTED, *[EXECUTING, evicted()] * 4, EXECUTING, ended())
    assert (job["id"], job["starts"], job["evictions"]) == ("4711.2", 5, 4)
    assert hours(job) == [1, 4, 0] and job["waiting_seconds"] == 5 * HOUR
    assert causes(job) == ["starts-over"] and "4.0 h" in job["findings"][0]["message"]


def test_a_job_that_waits_to_start_over_is_warned_and_a_removed_one_is_not(tell):
    assert "will start over" in tell(SUBMITTED, EXECUTING, evicted())["findings"][0]["message"]
    removal = 9, "Job was aborted by the user.\n\tvia condor_rm (by user ada)\n"
    assert not tell(SUBMITTED, EXECUTING, evicted(), removal)["findings"]


def test_standard_universe_keeps_its_checkpoints_and_no_more(tell):
    saved = evicted("(1) Job was checkpointed.", 10**8)
    killed = evicted(sent=10**8)
    runs = EXECUTING, saved, EXECUTING, CHECKPOINTED, CHECKPOINTED, killed, EXECUTING, ended()
    job = tell(SUBMITTED, *runs)
    assert hours(job) == [4, 1, 0] and job["checkpoints"] == 3 and not job["findings"]


def test_bytes_sent_without_a_checkpoint_prove_nothing(tell):
    job = tell(SUBMITTED, EXECUTING, evicted(sent=9000), EXECUTING, ended())
    assert hours(job) == [1, 0, 1] and causes(job) == ["may-start-over"]


def test_checkpoints_that_come_too_rarely(tell):
    run = EXECUTING, UPLOADED, evicted("(0) CPU times", 10**6)
    job = tell(SUBMITTED, *run, *run, EXECUTING, UPLOADED, ended())
    assert hours(job) == [4, 2, 0] and causes(job) == ["saves-too-rarely"]


def test_an_eviction_for_the_sake_of_a_checkpoint_loses_nothing(tell):
    eviction = evicted("(0) CPU times", 10**6, " Code 1025 Subcode 0", "\tReason: Rescheduling\n")
    job = tell(SUBMITTED, EXECUTING, UPLOADED, "05/17 02:00:00", eviction, EXECUTING, ended())
    assert hours(job) == [2, 0, 0] and job["checkpoints"] == 1 and not job["findings"]


def test_a_machine_lost_before_htcondor_logged_that_as_an_eviction(tell):
    lost = 24, "Job reconnection failed\n    Job disconnected too long\n"
    job = tell(SUBMITTED, EXECUTING, lost, EXECUTING, ended())
    assert job["evictions"] == 1 and hours(job) == [1, 1, 0] and causes(job) == ["starts-over"]


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        (INPUT_ERROR, "flips-missing-input"),
        ("Can no longer talk to condor_starter <10.0.0.2:32779>", "flips-error"),
        ("Failed to execute '/x/condor_exec.exe': Exec format error", "flips-missing-program"),
    ],
)
def test_shadow_exceptions_flip_a_job(tell, reason, cause):
    story = [SUBMITTED]
    for minute in range(10, 50, 10):
        story += [f"05/17 01:{minute}:00", EXECUTING, f"05/17 01:{minute}:02", exception(reason)]
    job = tell(*story)
    assert causes(job) == [cause] and (job["starts"], job["evictions"]) == (4, 0)
    assert "Run and Idle: 4 times" in job["findings"][0]["message"]


def test_an_output_that_is_missing_after_each_long_run(tell):
    job = tell(SUBMITTED, *[EXECUTING, exception(OUTPUT_ERROR)] * 2)
    assert causes(job) == ["flips-missing-output"] and hours(job) == [0, 2, 0]


@pytest.mark.parametrize(
    ("reason", "codes", "cause", "words"),
    [
        (INPUT_ERROR, "Code 13 Subcode 2", "missing-input", "file /home/ada/my run/memory.dat is"),
        (OUTPUT_ERROR, "Code 13 Subcode 2", "missing-output", "file w06.restrt was"),
        (
            "Error from slot1@n7: STARTER at 10.0.0.2 failed to send file(s) to <10.0.0.1:3310>; "
            "SHADOW at 10.0.0.1 failed to write to file /home/ada/md.nc: (errno 122) Disk quota",
            "Code 12 Subcode 122",
            "full-disk",
            "no room for /home/ada/md.nc",
        ),
        (
            "Error from slot1@node7: Failed to open '/home/ada/log/w06.err' as standard error: "
            "No such file or directory (errno 2)",
            "Code 7 Subcode 2",
            "missing-folder",
            "log/w06.err could not",
        ),
        (
            "Cannot access initial working directory /home/ada/window06: No such file or directory",
            "",
            "missing-folder",
            "folder /home/ada/window06 is",
        ),
        (
            "Error from slot1@disk7: Job has gone over memory limit of 2048 megabytes.",
            "Code 34 Subcode 0",
            "memory",
            "request_memory = 3100MB",
        ),
        ("Job has encountered an out-of-memory event.", "Code 34 Subcode 0", "memory", "Raise"),
        (
            "Error from slot1@highmemory: Job has exceeded allocated disk (1.00 GB).",
            "Code 34 Subcode 104",
            "disk",
            "request_disk",
        ),
        (
            "The system macro SYSTEM_PERIODIC_HOLD expression 'ImageSize > 400' evaluated to TRUE",
            "",
            "memory",
            "request_memory",
        ),
        (
            "The system macro SYSTEM_PERIODIC_HOLD expression 'MemoryUsage > 9 || DiskUsage > 9' "
            "evaluated to TRUE",
            "Code 26 Subcode 0",
            "other",
            "DiskUsage > 9",
        ),
        ("Job failed to complete in 72 hrs", "Code 21 Subcode 0", "time-limit", "--max-runtime"),
        (
            "FILETRANSFER:1:non-zero exit (1) from curl_plugin",
            "Code 12 Subcode 0",
            "transfer",
            "URL",
        ),
        ("via condor_hold (by user ada)", "", "on-request", "condor_release"),
        ("Reason unspecified \x1b[2J", "Code 0 Subcode 0", "other", 'unspecified [2J"'),
    ],
)
def test_other_wordings_of_holds(tell, reason, codes, cause, words):
    job = tell(SUBMITTED, EXECUTING, held(reason, codes))
    assert causes(job) == [f"held-{cause}"] and words in job["findings"][0]["message"]


def test_a_rule_that_removes_a_job_is_a_finding(tell):
    rule = "The system macro SYSTEM_PERIODIC_REMOVE expression 'RemoteWallClockTime > 7200'"
    job = tell(SUBMITTED, EXECUTING, (9, f"Job was aborted by the user.\n\t{rule}\n"))
    assert causes(job) == ["removed-by-policy"] and "--max-runtime" in job["findings"][0]["fix"]


@pytest.mark.parametrize(
    ("status", "words"), [(86, "--resume"), (126, "cannot be executed"), (143, "before anything")]
)
def test_the_wrappers_other_exits(tell, status, words):
    assert words in tell(SUBMITTED, EXECUTING, ended(status))["findings"][0]["message"]


def test_the_first_tables_of_resources_had_two_columns(tell):
    table = (
        "\tPartitionable Resources :    Usage  Request          \n"
        "\t   Cpus                 :                 2          \n"
        "\t   Memory (MB)          :      100     8192          \n"
    )
    job = tell(SUBMITTED, EXECUTING, ended(more=table))
    assert (job["peak_memory_bytes"], job["request_memory_bytes"]) == (100 << 20, 8192 << 20)
    assert (job["cpus_used"], job["request_cpus"]) == (None, 2)
    assert "lower request_memory" in job["notes"][0]


def test_one_number_can_be_two_jobs_and_a_doubled_event_is_one(tell):
    first, second = tell(
        SUBMITTED, EXECUTING, ended(), ended(), SUBMITTED, held("x"), RELEASED, EXECUTING, ended(3)
    )
    assert (first["state"], hours(first)) == ("finished", [1, 0, 0])
    assert (second["exit_status"], second["held_seconds"]) == (3, HOUR)
