"""The second copy."""

import fcntl
import os
import random
import signal
import stat

import pytest
from harness import Job, ckptwrap, flip_byte, size
from test_htcondor import WORK, Sandboxed

from ckptwrap.store.reader import reading

COUNT = """[ -f state ] && read n < state || { n=0; cp noise big; }
until [ -f ../go ]; do n=$((n + 1)); echo $n >> log; echo $n > state; sleep 0.01; done"""


@pytest.fixture
def mirror(folder):
    path = folder.with_name("mirror")
    path.mkdir()
    path.chmod(0o770)
    (folder / "noise").write_bytes(random.Random(1).randbytes(3_000_000))
    return path


def counting(folder, mirror, *arguments):
    options = "--mirror", mirror, "--every", "0.05s", "--state", "state", "--output", "[lb]?g"
    return Job(folder, *options, "--", "sh", "-c", COUNT, *arguments)


def commits_in(mirror):
    for path in mirror.glob("*.ckpt"):
        with reading(path) as reader:
            _, manifest = reader.newest_readable() or (None, None)
        return manifest.history.checkpoints if manifest else 0
    return 0


def complete(job):
    """Returns the count that it had reached."""
    (job / "../go").touch()
    job.finish()
    numbers = list(map(int, (job / "log").read_text().split())) if size(job / "log") else []
    assert numbers == list(range(1, len(numbers) + 1))
    return len(numbers)


def test_a_lost_checkpoint_resumes_from_the_mirror_which_gets_only_the_changes(folder, mirror):
    job = counting(folder, mirror).start().until(lambda: commits_in(mirror) >= 10)
    assert job.evict() == 85 and commits_in(mirror) == job.commits()
    [copy] = mirror.iterdir()
    assert size(copy) < 3_300_000 and stat.S_IMODE(copy.stat().st_mode) == 0o660
    assert ckptwrap("verify", copy).returncode == 0
    reached = int((job / "state").read_text() or 0)
    job.checkpoint.unlink()
    assert complete(job.move()) >= max(reached - 1, 10) and "mirror" in job.stderr
    assert (job / "big").read_bytes() == (job / "noise").read_bytes()
    assert not os.listdir(mirror) and not list(job.folder.glob(".ckptwrap*"))


def harm(path):
    with reading(path) as reader:
        files = reader.newest_readable()[1].step.files
    flip_byte(path, max(files, key=lambda each: each.size).extents[1].offset)


@pytest.mark.parametrize("worse", ["older", "damaged", "older mirror", "damaged mirror"])
def test_the_best_whole_copy_wins(folder, mirror, worse):
    job = counting(folder, mirror)
    job.start().until_saved(2).evict()
    [copy] = mirror.iterdir()
    early, early_copy = job.checkpoint.read_bytes(), copy.read_bytes()
    job.start().until_saved(5).evict()
    commits = job.commits()
    if worse in ("older", "damaged mirror"):
        job.checkpoint.write_bytes(early)
        commits = job.commits() if worse == "damaged mirror" else commits
    if worse == "older mirror":
        copy.write_bytes(early_copy)
    elif worse != "older":
        harm(job.checkpoint if worse == "damaged" else copy)
    complete(job.move())
    assert job.status()["checkpoints"] == commits
    assert (job / "big").read_bytes() == (job / "noise").read_bytes()


def test_another_input_is_another_job(folder, mirror):
    (folder / "input").write_text("1")
    job = counting(folder, mirror, "input")
    job.start().until_saved().evict()
    job.checkpoint.unlink()
    (job.move() / "input").write_text("2")
    assert complete(job) == 0 and commits_in(mirror)


@pytest.mark.parametrize("fault", ["absent", "hung", "a file"])
def test_a_broken_mirror_neither_stalls_nor_ends_the_job(folder, mirror, fault):
    job = counting(folder, mirror / "no/such" if fault == "absent" else mirror)
    if fault == "hung":  # whoever opens a leased file for writing waits, as on a dead server
        job.start().until(lambda: commits_in(mirror)).evict()
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        lease = os.open(next(mirror.iterdir()), os.O_RDONLY)
        fcntl.fcntl(lease, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    elif fault == "a file":
        mirror.rmdir()
        mirror.touch()
    assert job.start().until_saved(3).evict() == 85
    assert job.stderr.count("going on without the mirror") >= 1 and complete(job) >= 3
    if fault == "hung":
        os.close(lease)


def test_a_folder_that_anyone_can_write_is_refused(folder, mirror):
    mirror.chmod(0o1777)
    job = counting(folder, mirror)
    assert job.run() == 125 and "anyone can write" in job.stderr and not os.listdir(mirror)


def test_a_large_checkpoint_lives_in_the_mirror_alone(folder, mirror):
    options = "--mirror", mirror, "--spool-limit", "1MB", "--every", "0.2s"
    job = Sandboxed(folder, *options, work=WORK.replace("n=0;", "n=0; cp noise big;"))
    assert job.run() == job.run() == 85 and size(job.checkpoint) < 20_000
    assert "best copy" not in job.stderr, "a restart in place needs no download"
    assert job.status()["state"] == "resumable" and str(mirror) in job.status()["only_in"]

    away = mirror.rename(mirror.with_name("away"))
    mirror.touch()
    assert job.move().run() == 85 and "out of reach" in job.stderr
    assert size(job.checkpoint) > 3_000_000
    mirror.unlink()
    away.rename(mirror)
    job.ad["NumJobStarts"] = 2
    job.move().complete()
    assert job.status()["checkpoints"] == 2 and (job / "big").exists()
    assert commits_in(mirror) == 2, "it stays until the results are home"
