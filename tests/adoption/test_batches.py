"""celery-batches, which runs many calls as one. It is installed only beside a Celery that it allows."""

import pytest

from tests.adoption.apps import site_with_backend
from tests.adoption.test_what_is_tracked import tracked_names
from tests.support import PATIENCE, probe, task
from vega_celery import SetupError

Batches = pytest.importorskip("celery_batches").Batches


@task(tracked=False, name="legacy.doubles", base=Batches, flush_every=3, flush_interval=0.1)
def doubles(requests):
    for request in requests:
        probe.note("doubled", request.args[0])
        doubles.backend.mark_as_done(request.id, request.args[0] * 2, request=request)


def test_a_pattern_leaves_a_task_with_a_strategy_of_its_own_alone(request, tmp_path):
    with site_with_backend(request, tmp_path, vega_track=["legacy.*"]) as site:
        site.start_worker(concurrency=1)
        assert [it.get(PATIENCE) for it in [doubles.delay(number) for number in range(3)]] == [0, 2, 4]
        assert (sorted(probe.notes("doubled")), site.vega.find()) == ([0, 1, 2], [])


def test_a_batch_is_refused_by_its_whole_name_too():
    with pytest.raises(SetupError, match="celery-batches"):
        tracked_names(["shop.pay"], base=Batches)
