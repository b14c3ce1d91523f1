"""What `vega_track` leaves to Celery."""

from celery import Celery

from tests.adoption.apps import site_with_backend
from tests.support import PATIENCE, task
from vega_celery import Vega


@task(tracked=False, name="legacy.pairs")
def pairs():
    return {1: (2, 3)}


def test_by_name_a_result_reads_as_the_result_serializer_gives_it(request, tmp_path):
    conf = {"vega_track": ["legacy.*"], "result_serializer": "pickle", "result_accept_content": ["pickle"]}
    with site_with_backend(request, tmp_path, **conf) as site:
        site.start_worker(concurrency=1)
        handle = pairs.delay()
        assert (handle.get(PATIENCE), handle.snapshot().state) == ({1: (2, 3)}, "success")


def nothing():
    pass


def tracked_names(patterns, **options):
    app = Celery(set_as_current=False)
    app.conf.vega_track = patterns
    Vega(app)
    tasks = [app.task(name=name, shared=False, **options)(nothing) for name in ("shop.pay", "shop.ping")]
    return [it.name for it in tasks if hasattr(it, "vega_options")]


def test_a_pattern_with_an_exclamation_mark_leaves_tasks_out():
    assert tracked_names(["shop.*", "!*.ping"]) == ["shop.pay"]


def test_a_task_with_a_strategy_of_its_own_is_tracked_by_its_whole_name():
    assert tracked_names(["shop.*", "shop.pay"], Strategy="shop:strategy") == ["shop.pay"]
