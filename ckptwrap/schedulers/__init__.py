"""What the node tells a job, and how a job leaves."""

import os

from ckptwrap.schedulers.base import Scheduler


def detect() -> Scheduler:
    if job_ad := os.environ.get("_CONDOR_JOB_AD"):
        from ckptwrap.schedulers.htcondor import HTCondor

        return HTCondor(job_ad)
    if any(name.startswith("SLURM_") for name in os.environ):
        from ckptwrap.schedulers.slurm import Slurm

        return Slurm()
    return Scheduler()
