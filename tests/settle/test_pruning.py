"""Pruning deletes what is old and unneeded, and nothing else."""

from datetime import timedelta

import pytest

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.stock import echo, fail, gated
from vega_celery import NotResumable, UnknownTask, current_context
from vega_celery.store import pruning


@task
def loop(left):
    if left:
        loop.delay(left - 1)
    else:
        probe.note("last link", current_context().id)
        probe.hold("last link")


@task
def order():
    return vega.wait_all([echo.s(1), fail.s()])


@task
def supervises():
    probe.note("child", order.delay().id)
    probe.hold("supervisor")


@pytest.fixture(autouse=True)
def _empty(request):
    if "site" in request.fixturenames:
        request.getfixturevalue("site")
        vega.prune(0)


def ids():
    return {snapshot.id for snapshot in vega.find(limit=None)}


def prune_after_a_dry_run():
    before = ids()
    foreseen = vega.prune(0, dry_run=True)
    assert ids() == before
    assert vega.prune(0) == foreseen == len(before - ids())
    assert vega.check() == []
    return foreseen


def test_old_trees_go_with_their_events_and_waits(site):
    failed, succeeded = order.delay(), echo.apply_async(after=echo.delay())
    reaches(failed, "error")
    reaches(succeeded, "success")
    assert vega.prune(timedelta(hours=1)) == 0
    assert prune_after_a_dry_run() == 6
    assert [site.sql(f"SELECT count(*) FROM vega_{it}")[0][0] for it in ("tasks", "events", "waits")] == [0, 0, 0]
    with pytest.raises(UnknownTask):
        succeeded.snapshot()


def test_a_waiting_join_keeps_its_own_and_its_borrowed_results(site):
    lent, unrelated = echo.delay("lent"), echo.delay()
    lent.get(PATIENCE), unrelated.get(PATIENCE)
    join = vega.wait_all([echo.s("own"), lent, gated.s("slow")])
    until(lambda: join.snapshot().counts.succeeded == 2)
    assert prune_after_a_dry_run() == 1
    probe.release("slow")
    assert join.get(PATIENCE) == ["own", "lent", "slow"]


def test_an_open_join_keeps_its_finished_members_while_many_batches_go(site):
    vega.map(echo, range(3 * pruning.BATCH)).get(PATIENCE)
    batches = []
    with vega.open_join() as join:
        join.add(echo.s("member")).get(PATIENCE)
        assert vega.prune(0, dry_run=True) == 3 * pruning.BATCH + 1
        vega.prune(0, on_progress=lambda looked_at, of_about, deleted: batches.append(deleted))
    assert join.get(PATIENCE) == ["member"]
    assert (len(batches), batches[-1]) == (4, 3 * pruning.BATCH + 1)


def test_a_running_task_keeps_all_that_a_resume_of_its_failed_child_needs(site):
    supervises.delay()
    reaches(vega.handle(probe.noted("child")[0]), "error")
    assert prune_after_a_dry_run() == 0


def test_an_endless_loop_sheds_its_old_links_and_can_still_be_cancelled(site):
    first = loop.delay(30)
    last = vega.handle(probe.noted("last link")[0])
    until(lambda: len(vega.find(state="success")) == 30)
    assert prune_after_a_dry_run() == 28
    assert [node.snapshot.id for node in first.tree().walk()] == [first.id, last.snapshot().parent_id, last.id]
    first.cancel()
    assert last.when_cancelled(PATIENCE) == "parent"


def test_a_run_that_was_stopped_half_way_cannot_be_resumed_and_is_finished_later(site):
    join = vega.map(fail, range(2 * pruning.BATCH))
    reaches(join, "error")

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vega.prune(0, on_progress=interrupt)
    assert vega.check() == []
    with pytest.raises(NotResumable, match="pruned"):
        join.resume()
    assert prune_after_a_dry_run() == pruning.BATCH + 1


def test_a_resumed_run_keeps_the_run_that_it_came_from(site):
    first = vega.wait_all([echo.s(), gated.s("slow")])
    until(lambda: probe.notes("slow") and first.snapshot().counts.succeeded)
    first.cancel()
    until(lambda: not vega.find(state="cancelling"))
    first.resume()
    assert prune_after_a_dry_run() == 0


def test_workers_prune_by_the_retention(bare):
    bare.start_worker(concurrency=2, vega_retention=0.2, vega_lease_seconds=2)
    running, finished = gated.delay("running"), echo.delay()
    until(lambda: ids() == {running.id})
    with pytest.raises(UnknownTask):
        finished.get(PATIENCE)
