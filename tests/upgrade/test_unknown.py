"""What a later release may write. This one passes over it, and does its work as if it were not there."""

import json

import pytest

from tests.support import PATIENCE, commands, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.stock import add, echo, gated, record
from vega_celery import current_context

WORKER = ("--concurrency", "2")
COMMANDS = ("show", "why", "timeline", "events", "tree")
LATER = {"from_a_later_release": {"any": ["thing", 1]}, "and_a_list": [1, 2]}


@task
def packs():
    current_context().progress(2, 3, "packed jam", shelf=7)
    probe.hold("packs")


def rewrite(site, handle, column, change):
    """Changes the JSON in a column of the task's row."""
    ((stored,),) = site.sql(f"SELECT {column} FROM vega_tasks WHERE id = :id", id=handle.id)
    is_text = isinstance(stored, str)
    changed = json.dumps(change(json.loads(stored if is_text else bytes(stored))))
    statement = f"UPDATE vega_tasks SET {column} = :changed WHERE id = :id"
    site.sql(statement, changed=changed if is_text else changed.encode(), id=handle.id)


def add_event(site, handle, what):
    site.sql(
        "INSERT INTO vega_events (task_id, what, reason, attempt, at) "
        "SELECT task_id, :what, 'some-reason', attempt, at FROM vega_events "
        "WHERE task_id = :id ORDER BY seq DESC LIMIT 1",
        id=handle.id,
        what=what,
    )


def reports(site, handle):
    """What the commands give as JSON. Their prose is made and left out, since it tells how long ago things were."""
    for command in COMMANDS:
        assert commands.run(site, command, handle.id)
    found = {command: commands.report(site, command, handle.id) for command in COMMANDS}
    return {**found, "why": found["why"]["chain"]}


def readings(site, handle):
    """All that can be read of a task that has ended."""
    return {
        "snapshot": repr(handle.snapshot()),
        "state": handle.state,
        "history": handle.events(),
        "subscribe": list(handle.subscribe()),
        "stream": [event for event in vega.subscribe(follow=False) if event.task_id == handle.id],
        "check": vega.check(),
        **reports(site, handle),
    }


def test_events_after_the_end(site):
    handle = vega.wait_all([echo.s(1)], then=echo.s())
    reaches(handle, "success")
    before, recent = readings(site, handle), commands.report(site, "events", "-n", "1")
    for what in ("task:migrated", "paused", "parked:elsewhere"):
        add_event(site, handle, what)
    assert readings(site, handle) == before
    assert commands.report(site, "events", "--after", recent[-1]["cursor"]) == []
    assert "some-reason" not in commands.run(site, "events")


def test_an_event_on_the_way(site):
    handle = gated.delay("gate")
    reaches(handle, "running")
    following = handle.subscribe()
    states = [next(following).state for _ in range(3)]
    add_event(site, handle, "task:migrated")
    reports(site, handle)
    assert vega.check() == []
    probe.release("gate")
    states += [event.state for event in following]
    assert states == ["idle", "queued", "running", "success"]

    found = readings(site, handle)
    assert [event.state for event in found["stream"]] == [event["state"] for event in found["events"]] == states
    (line,) = found["timeline"]["tasks"]
    assert [span["state"] for span in line["spans"]][-2:] == ["queued", "running"]


def test_a_field_in_the_plan_of_a_join(site):
    join = vega.wait_n(2, [gated.s("gate", 1), echo.s(2)], then=echo.s())
    until(lambda: join.snapshot().counts.succeeded, "the second branch")
    rewrite(site, join, "plan", lambda plan: plan | LATER)
    reports(site, join)
    probe.release("gate")
    assert join.get(timeout=PATIENCE) == [1, 2]
    readings(site, join)


def test_a_field_in_the_plan_of_a_join_that_is_resumed(site):
    join = vega.wait_all([gated.s("gate", 1)], then=echo.s())
    join.cancel()
    until(lambda: all(node.snapshot.state.is_final for node in join.tree().walk()), "the join to stop")
    rewrite(site, join, "plan", lambda plan: plan | LATER)
    probe.release("gate")
    assert join.resume().get(timeout=PATIENCE) == [1]


def test_a_field_in_the_steps_of_a_compensation(site):
    undo = record.si("first") | record.si("second")
    join = vega.wait_all([gated.s("gate", fails=True)], compensate=undo)
    rewrite(site, join, "undo", lambda steps: [step | LATER for step in steps])
    reports(site, join)
    probe.release("gate")
    assert probe.noted("record", 2) == ["first", "second"]


def test_an_element_of_progress(site):
    handle = packs.delay()
    progress = until(lambda: handle.snapshot().progress, "its progress")
    rewrite(site, handle, "progress", lambda parts: [*parts, LATER])
    assert (handle.snapshot().progress, handle.state) == (progress, "STARTED")
    assert reports(site, handle)["show"]["progress"]["message"] == "packed jam"

    probe.release("packs")
    reaches(handle, "success")
    before = readings(site, handle)
    rewrite(site, handle, "progress", lambda parts: [*parts, LATER])
    assert readings(site, handle) == before


@pytest.mark.parametrize("width", [1, WIDE], ids=["task", "parcel"])
def test_a_field_in_the_header(site, width):
    join = vega.map(record.s().set(queue="unserved"), ["ran"] * width)

    def moves_on():
        for message in site.take_messages("unserved"):  # a parcel is split as it is claimed
            site.deliver(message, headers={**message.headers, "vega": message.headers["vega"] | LATER})
        return join.ready()

    until(moves_on, "the join")
    assert join.get() == probe.notes("record") == ["ran"] * width


def test_a_column_in_every_table(site):
    def work():
        holder = echo.apply_async([1], key="printer")
        branches = [holder, add.s(1, 1).set(countdown=0.01), vega.map.s(echo, range(WIDE), merge="none")]
        join = vega.wait_all(branches, then=echo.s())
        assert join.get(timeout=PATIENCE) == [1, 2, None]
        return join

    earlier = work()
    before = readings(site, earlier)
    for table in ("tasks", "events", "waits", "parcels", "workers", "store"):
        site.sql(f"ALTER TABLE vega_{table} ADD COLUMN from_a_later_release TEXT DEFAULT 'anything'")
    assert readings(site, earlier) == before
    readings(site, work())
