"""A wide join is resumed a batch at a time, and its branches travel in parcels again."""

from collections import Counter

import pytest

from tests.support import PATIENCE, probe, task, vega
from tests.support.current import workflow
from tests.support.joined import failure_of, stopped
from vega_celery.lifecycle import batches
from vega_celery.runtime.core import Runtime
from vega_celery.settle import reusing
from vega_celery.store import parcels

WIDTH = 1100
BROKEN = [3, *range(200, 240, 2), *range(1040, WIDTH)]


@task(bind=True)
def item(self, number):
    if probe.notes("mended"):
        probe.note("ran", [number, self.request.id])
    elif number in BROKEN:
        raise ValueError(number)
    return number


def items():
    return vega.map(item, range(WIDTH), tolerate=len(BROKEN) - 1)


@task
def returning():
    return items()


@workflow
def waiting():
    return items().get()


@pytest.mark.parametrize("top", ["the map", "a task", "a workflow"])
def test_only_the_failed_items_run_again_and_most_have_no_message_of_their_own(site, top, monkeypatch):
    assert WIDTH > batches.WEIGHT // 2 > reusing._RESTORED_AT_ONCE
    handle = {"the map": items, "a task": returning.delay, "a workflow": waiting.delay}[top]()
    failure_of(handle)
    (group,) = vega.errors(unresolved=True)
    assert (group.name, group.count, group.tasks) == (item.name, len(BROKEN), len(BROKEN) + 1 + (top != "the map"))
    stopped(handle)
    probe.note("mended")
    rows_held, commit = [], Runtime.commit

    def measured(self, change, stripes):
        return commit(self, lambda work: (change(work), rows_held.append(len(work._rows)))[0], stripes)

    monkeypatch.setattr(Runtime, "commit", measured)
    assert vega.resume(group=group.id).done == 1
    assert max(rows_held) < WIDTH and vega.count(unresolved=True) == 0
    assert handle.resume().get(PATIENCE) == list(range(WIDTH))
    assert Counter(number for number, _ in probe.notes("ran")) == Counter(BROKEN)
    ids = {task_id for _, task_id in probe.notes("ran")}
    claims = [claim for task_id, claim in site.sql("SELECT id, claim FROM vega_tasks") if task_id in ids]
    assert len(set(claims)) < len(BROKEN)


def test_a_resumed_map_that_is_cancelled_part_way_is_resumed_whole(bare, monkeypatch):
    join = vega.map(item, range(600))
    join.cancel()
    with monkeypatch.context() as dying:
        dying.setattr(Runtime, "_finish_deferred_jobs", lambda self, trees: None)
        second = join.resume()
    assert second.snapshot().counts.total == reusing._RESTORED_AT_ONCE
    second.cancel()
    third = second.resume()
    assert [(it.snapshot.branch, it.snapshot.state) for it in third.tree().children] == [
        (number, "queued") for number in range(600)
    ]
    ranges = bare.sql("SELECT low, high FROM vega_parcels WHERE task_id = :id", id=third.id)
    assert sum(high - low for low, high in ranges) == 600 and len(ranges) < 3 * parcels._FIRST_PIECES
