import pytest

from tests.chaos.faults import KINDS
from tests.chaos.run import run
from tests.conftest import require

ALWAYS_MET = ("steps", "parks", "undos", "timeouts", "promises", "retries", "resumed runs")


@pytest.mark.timeout(500)
def test_a_short_chaos_run_ends_clean(tmp_path):
    require("initdb")
    require("redis-server")
    report = run(tmp_path, seed=1, tasks=6000, faults=len(KINDS), workflows=12, pause=0.8, limit=300)
    assert not report.problems, report.summary()
    assert set(report.faults) == set(KINDS)
    assert all(report.work.values()), report.work
    assert all(report.workflows[name] for name in ALWAYS_MET), report.workflows
