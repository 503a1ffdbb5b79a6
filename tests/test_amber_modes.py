"""Which runs the Amber driver takes on. These read inputs only; nothing is run."""

import re

import pytest
from harness import TOP

from ckptwrap import drivers
from ckptwrap.drivers.amber import modes
from ckptwrap.drivers.base import Job
from ckptwrap.options import Options

GB = "igb=1, nstlim=1000000"
END = " &wt type='END' /\n"


@pytest.fixture
def select(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def select(settings, rest="", command="sander"):
        (tmp_path / "prmtop").write_text("%FLAG POINTERS\n%FORMAT(10I8)\n   30000\n%FLAG X\n")
        (tmp_path / "mdin").write_text(f"title\n &cntrl {settings} /\n{rest}")
        words = command.split()
        job = Job(words, words[0], {}, Options(), "journal", "scratch", lambda _: False)
        return drivers.select(job)

    return select


@pytest.mark.parametrize(
    ("settings", "rest", "command", "named"),
    [
        (GB, "", "sander.MPI -ng 8 -groupfile g -rem 1", "replica exchange"),
        (f"{GB}, icnstph=1", "", "sander", "constant pH"),
        (f"{GB}, IAMD=3", "", "pmemd", "accelerated MD"),
        (f"{GB}, ntt=9", "", "sander", "thermostat"),
        (f"{GB}, icfe=1, clambda=0.5", "", "pmemd.cuda", "thermodynamic integration"),
        (f"{GB}, iamoeba=1", "", "sander", "AMOEBA"),
        (f"{GB}, imin=5", "", "sander", "post-processing"),
        (f"{GB}, brand_new=1", "", "sander", "brand_new=1"),
        (f"{GB}, ntr=1, restraintmask=':1<:5.0'", "", "sander", "by distance"),
        (f"{GB}, nmropt=1", f" &wt type='DISAVE' /\n{END}", "sander", "DISAVE"),
        (f"{GB}, nmropt=1", "", "sander", "type='END'"),
        (GB, " &smd output_file='a/b' /\n", "sander", "&smd"),
        (f"{GB}, nmropt=1", f"{END} &rst iat=1,2, IRSTYP = 1 /\n", "sander", "relative"),
        (
            f"{GB}, nmropt=1",
            f" &wt type='DUMPFREQ', istep1=5 /\n{END} &rst /\n",
            "sander",
            "DUMPAVE",
        ),
        ("imin=1, maxcyc=50000", "", "pmemd", "minimisation"),
        (GB, "", "sander -A", "-A"),
        (GB, "", "sander -o stdout", "-o"),
        (GB, "", "sander -i absent", "absent"),
        ("igb=1, nstlim=1.e6", "", "sander", "whole number"),
        ("igb=1, nstlim=5000, nscm=5000", "", "sander", "nscm=5000"),
    ],
)
def test_what_cannot_be_resumed_is_named(select, settings, rest, command, named):
    driver = select(settings, rest, command)
    assert driver.fidelity == "unprotected" and named in driver.unprotected_reason


@pytest.mark.parametrize(
    ("settings", "command", "fidelity"),
    [
        (f"{GB}, iamd=0, icnstph=0", "/opt/amber/bin/sander", "exact"),
        (f"{GB}, ntt=3, gamma_ln=1.0", "sander", "statistical"),
        ("nstlim=1000000", "sander", "statistical"),
        (GB, "mpirun -np 4 pmemd.MPI -O", "statistical"),
        (GB, "pmemd.cuda_SPFP -AllowSmallBox", "statistical"),
    ],
)
def test_fidelity(select, settings, command, fidelity):
    assert select(settings, command=command).fidelity == fidelity


@pytest.mark.parametrize(
    ("settings", "interval"),
    [
        ("ntpr=50000, ntwx=1000000", 1000),
        ("nscm=0, ntpr=100, ntwx=5000", 100),
        ("nscm=700, ntt=2, vrand=300", 2100),
        ("ntt=11, tautp=0.7, dt=0.002", 1000),
        ("ntwx=333", 333000),
        ("ntpr=333, nstlim=100000", 1000),
    ],
)
def test_cuts_respect_the_physics_and_stay_frequent_when_output_is_rare(select, settings, interval):
    assert select(f"{GB}, {settings}")._interval == interval


def test_the_docs_table_every_mode_that_is_refused():
    page = (TOP / "docs/amber.md").read_text()
    tabled = set(re.findall(r"\w+", page))
    assert not {*modes._STATEFUL, *modes._SAFE_VALUES} - {"ntxo"} - set(map(str.lower, tabled))
