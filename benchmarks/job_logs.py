"""`explain` on logs of 10 and 100 MB, beside HTCondor's own reader."""

import json
import os
import re
import subprocess
import sys
from itertools import cycle

from measure import CKPTWRAP, TOP, medians, row, seconds

LOGS = TOP / "tests/data/logs"
OWN_READER = """
import htcondor2, sys
for event in htcondor2.JobEventLog("big.log").events(0):
    event.type, event.cluster, event.proc, event.timestamp
assert event.cluster == int(sys.argv[1]), "it stopped early"
"""
_CLUSTER = re.compile(r'(?m)(^\d{3} \(|"Cluster": |"Cluster"><i>)\d+')


def _write(paths, megabytes):
    """The real pool's logs again and again, as new jobs. Returns how many jobs there are."""
    texts = cycle([_CLUSTER.sub("\\1\0", path.read_text()) for path in paths])
    jobs = 0
    with open("big.log", "w") as file:
        while file.tell() < megabytes * 10**6:
            jobs += 1
            file.write(next(texts).replace("\0", str(jobs)))
    return jobs


def _row(title, paths, megabytes, *options):
    jobs = _write(paths, megabytes)
    explain = [CKPTWRAP, "explain", "big.log"]
    assert len(json.loads(subprocess.check_output([*explain, "--json"]))["jobs"]) == jobs
    commands = [*explain, *options], [sys.executable, "-c", OWN_READER, str(jobs)]
    settings = os.environ | {"CONDOR_CONFIG": "/dev/null"}
    timers = (
        lambda each=each: seconds(each, env=settings) for each in commands[: 2 - len(options)]
    )
    row(title, f"{megabytes} MB", f"{jobs:,}", *(f"{each:.1f} s" for each in medians(3, *timers)))


def text():
    left_out = "xml", "json", "no-year", "dag-nodes"
    paths = [path for path in sorted(LOGS.iterdir()) if not path.stem.startswith(left_out)]
    row("log", "size", "jobs", "`explain`", "`JobEventLog`, reading only")
    _row("text", paths, 10)
    _row("text", paths, 100)
    for option in ("--json", "--plot"):
        _row(f"text, with `{option}`", paths, 100, option)


def other_forms():
    _row("XML", [LOGS / "xml.log"], 100)
    _row("JSON", [LOGS / "json.log"], 100)


MEASURES = text, other_forms
