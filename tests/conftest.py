import os
import shutil
import signal
import subprocess

import conda
import psutil
import pytest
from harness import EXAMPLES, ckptwrap
from pool import Pool

# A shell starts a background job with these ignored, which the jobs under test would inherit.
for number in (signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def _leave_nothing_running():
    before = set(psutil.Process().children())
    yield
    for process in set(psutil.Process().children()) - before:
        process.kill()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job").mkdir()
    return tmp_path / "job"


@pytest.fixture(scope="session")
def walk(tmp_path_factory):
    """examples/c, compiled."""
    folder = tmp_path_factory.mktemp("walk") / "example"
    shutil.copytree(EXAMPLES / "c", folder)
    subprocess.run(
        ["cc", "-O2", "-Wall", "-Werror", "-o", "walk", "walk.c"], cwd=folder, check=True
    )
    return folder


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "ckptwrap"
    result = ckptwrap("bundle", "-o", path)
    assert result.returncode == 0, result.stderr
    return path


@pytest.fixture(scope="session")
def amber_env():
    home = conda.environment("amber")
    path = f"{home}/bin:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "AMBERHOME": str(home), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def amber_example(tmp_path_factory, amber_env):
    """examples/amber, with its topology built."""
    folder = tmp_path_factory.mktemp("amber") / "example"
    shutil.copytree(EXAMPLES / "amber", folder)
    tleap = ["tleap", "-f", "peptide.leap"]
    subprocess.run(tleap, cwd=folder, env=amber_env, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    if os.geteuid() != 0:
        assert not os.environ.get("CI"), "CI must run as root, so that the pool tests run"
        pytest.skip("the pool's daemons need root, for a chroot and namespaces of their own")
    pool = Pool(tmp_path_factory.mktemp("pool"))
    yield pool
    pool.stop()


@pytest.fixture
def home(pool, bundle, tmp_path):
    folder = pool.new_folder(tmp_path.name)
    shutil.copy(bundle, folder / "ckptwrap")
    yield folder
    pool.call("condor_rm", "-all", check=False)
