"""A process is killed at each step from a task's write to the publish that follows its end."""

import pytest

from tests.support import PATIENCE, crashes, path, probe, vega
from tests.support.faults import WIDE
from tests.support.stock import echo, gated, record
from vega_celery import UnknownTask

CONF = {"vega_lease_seconds": 1}
WORKER = ("--concurrency", "1")  # so that nothing else is in flight when the crash comes

# From the end of a join's last branch to the start of its `then`: how many attempts each of the two takes.
HAND_OVER = {
    "before settle": (2, 1),
    "after last write": (2, 1),
    "before publish": (1, 1),
    "after publish": (1, 1),
    "after receipt": (1, 1),
    "before claim": (1, 1),
    "after claim": (1, 2),
}
# Messages are received by the main process. Before its claim, a pool process has changed nothing.
CRASHES = [(point, "process") for point in HAND_OVER if point != "after receipt"]
CRASHES += [(point, "worker") for point in HAND_OVER if point != "before claim"]


def start_a_task(task_id):
    record.apply_async(["ran"], task_id=task_id)


def start_a_join(task_id):
    vega.wait_all([*(record.s(item) for item in range(WIDE)), echo.s(WIDE)], then=record.s("then"), task_id=task_id)


@pytest.mark.parametrize(("point", "victim"), CRASHES)
def test_a_join_fires_once_wherever_the_hand_over_dies(site, fleet, point, victim):
    join = vega.wait_all([echo.delay(1), gated.s("last")], then=record.s())
    probe.noted("last")
    crashes.arm(point, victim)
    probe.release("last")
    crashes.happened(point)
    if victim == "worker":
        fleet.worker.wait_for_exit()
        fleet.replace()
    assert join.get(PATIENCE) == [1, "last"]
    assert (len(probe.notes("last")), join.snapshot().attempt) == HAND_OVER[point]
    assert probe.notes("record") == [[1, "last"]]
    assert path(join).count("success") == 1


@pytest.mark.parametrize("point", ["before publish", "after publish"])
def test_a_join_that_fires_in_one_statement_runs_once_when_the_publish_dies(site, point):
    join = vega.wait_all([echo.s(1), gated.s("last")], then=record.s())
    probe.noted("last")
    crashes.arm(point)
    probe.release("last")
    crashes.happened(point)
    assert join.get(PATIENCE) == [1, "last"]
    assert (probe.notes("last"), probe.notes("record")) == ([1], [[1, "last"]])


def test_each_item_of_a_map_runs_once_when_a_later_claim_dies(site):
    items = list(range(400))
    crashes.arm("after next parcel claim")
    join = vega.map(record, items)
    assert join.get(PATIENCE) == items
    assert sorted(probe.notes("record")) == items
    recovered = site.sql("SELECT id FROM vega_tasks WHERE parent_id = :id AND attempt = 2", id=join.id)
    assert bool(recovered) == site.is_postgres  # on SQLite the shortcut claims nothing


@pytest.mark.parametrize("point", ["before parcel claim", "after parcel claim"])
def test_each_item_of_a_map_runs_once_when_its_claim_dies(site, point):
    crashes.arm(point)
    assert vega.map(record, range(WIDE)).get(PATIENCE) == list(range(WIDE))
    crashes.happened(point)
    assert sorted(probe.notes("record")) == list(range(WIDE))


def test_a_link_and_a_chain_are_sent_once_when_the_process_dies_after_the_settle(site):
    crashes.arm("after settle")
    last = (record.s(1, "first").set(link=[record.s("link")]) | record.s("next")).delay()
    assert last.get(PATIENCE) == 1
    crashes.happened("after settle")
    assert [probe.noted(name) for name in ("first", "link", "next")] == [[1]] * 3


@pytest.mark.parametrize("point", ["before publish", "after publish"])
def test_a_task_runs_once_when_its_caller_dies_after_the_write(site, point):
    crashes.arm(point)
    task_id = f"task {point}"
    crashes.call_and_die(site, start_a_task, task_id)
    assert vega.handle(task_id).get(PATIENCE) == "ran"
    assert probe.notes("record") == ["ran"]


def test_a_join_runs_whole_when_its_caller_dies_before_the_publish(site):
    crashes.arm("before publish")
    crashes.call_and_die(site, start_a_join, "written")
    assert vega.handle("written").get(PATIENCE) == list(range(WIDE + 1))
    assert (sorted(probe.notes("record")), len(probe.notes("then"))) == (list(range(WIDE)), 1)


@pytest.mark.parametrize("point", ["after branch write", "after last write"])
def test_a_join_is_never_left_half_built(site, point):
    before = site.sql("SELECT count(*) FROM vega_tasks")
    crashes.arm(point)
    crashes.call_and_die(site, start_a_join, "unwritten")
    with pytest.raises(UnknownTask):
        vega.handle("unwritten")
    assert site.sql("SELECT count(*) FROM vega_tasks") == before
