import pytest

from tests.chaos.run import run
from tests.conftest import require


@pytest.mark.timeout(400)
def test_a_short_chaos_run_ends_clean(tmp_path):
    require("initdb")
    require("redis-server")
    report = run(tmp_path, seed=1, tasks=1500, faults=10, pause=0.8, limit=200)
    assert report.problems == []
    assert {"kill_worker", "restart_postgres", "empty_redis"} <= set(report.faults)
