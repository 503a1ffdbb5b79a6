import random

import pytest

from ckptwrap.store.records import History
from ckptwrap.supervisor.timer import auto_interval

HOUR = 3600


def intervals(**history):
    chance = random.Random(3)
    return [auto_interval(History(**{"checkpoints": 1} | history), chance) for _ in range(300)]


def test_the_first_save_comes_within_a_minute():
    assert max(intervals(checkpoints=0)) <= 60


@pytest.mark.parametrize("cost", [0.001, 1, 10, 30, 35.9, 200])
@pytest.mark.parametrize("evictions", [0, 5, 500])
def test_overhead_stays_within_one_percent_and_saves_are_hourly_when_that_fits(cost, evictions):
    chosen = intervals(
        commit_seconds=cost / 4, restart_seconds=cost * 3 / 4, run_seconds=1e6, evictions=evictions
    )
    assert cost / min(chosen) <= 0.01 + 1e-12
    assert max(chosen) <= HOUR or cost > 36


def test_the_interval_follows_young_and_daly():
    calm, stormy = (intervals(commit_seconds=2, run_seconds=66 * HOUR, evictions=n) for n in (0, 8))
    assert sum(calm) / 300 == pytest.approx((2 * 2 * 72 * HOUR) ** 0.5, rel=0.03)
    assert sum(stormy) / 300 == pytest.approx((2 * 2 * 8 * HOUR) ** 0.5, rel=0.03)


@pytest.mark.parametrize("cost", [0.001, 5, 30, 200])
def test_jobs_do_not_upload_together(cost):
    chosen = intervals(commit_seconds=cost)
    assert max(chosen) / min(chosen) > 1.1
