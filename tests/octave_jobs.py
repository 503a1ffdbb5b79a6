"""Runs scripts in Octave, plainly and under ckptwrap."""

import os
import shutil
import subprocess

import conda
from harness import PROGRAMS, ckptwrap
from python_jobs import PacedJob, results, write


def environment():
    home = conda.environment("octave")
    return {
        "PATH": f"{home}/bin:{os.defpath}",
        "OCTAVE_HOME": str(home),
        "OCTAVE_PATH": str(PROGRAMS / "octave"),
        "OMP_NUM_THREADS": "1",
    }


def paced(folder, source, *options, command=("octave-cli", "main.m")):
    write(folder, {"main.m": source})
    return PacedJob(folder, *options, "--", *command, env=environment())


def plain_results(folder, command):
    """Without the wrapper, but with the helpers."""
    copy, helpers = shutil.copytree(folder, folder.with_name("plain")), folder.with_name("helpers")
    assert ckptwrap("matlab-helpers", "--to", helpers).returncode == 0
    env = environment()
    env["OCTAVE_PATH"] += f":{helpers}"
    subprocess.run(command, cwd=copy, env=env, check=True, stdout=subprocess.DEVNULL)
    return results(copy)
