"""The released code leaves work in every state, and its worker is killed. This code reads it and finishes it."""

from types import SimpleNamespace

import pytest

from tests.conftest import BACKENDS
from tests.support import PATIENCE, commands, probe, reaches, until, vega
from tests.support.sites import UNFINISHED
from tests.upgrade import work
from tests.upgrade.work import AS_ASKED, CHILD_RUNS, RICH, WIDE
from vega_celery import JoinFailed, State

CONF = {"vega_lease_seconds": 2}

VALUES = {
    "success": RICH,
    "retried": [1, None],
    "running": 5,
    "after": 3,
    "keyed": RICH,
    "join": 11,
    "join with steps": 16,
    "gated map": sum(range(WIDE)) + WIDE,
    "map with a window": [1, 2, 3],
    "returned handle": 5,
    "replaced": 3,
    "chain": 8,
    "retry": [1, "ash"],
    "lost": "lost",
    "lost map": sum(range(WIDE)) + WIDE,
    "sent": 4,
    "sent map": sum(range(WIDE)) + 2 * WIDE,
    "sent chain": 3,
    "countdown": 6,
    "eta": 8,
    **{f"options {how}": AS_ASKED for how in ("sent", "delayed", "after", "keyed", "then")},
}


@pytest.fixture(scope="module", params=BACKENDS)
def _upgraded(request, released_site):
    with released_site(request.param, "--concurrency", "4") as site:
        released = site.released
        site.ids = released.call(work.finished_work) | released.call(work.work_under_way)
        site.released_worker.close()
        site.ids |= released.call(work.work_for_no_worker)

        def look(call):
            return SimpleNamespace(tasks=call(work.read), stream=call(work.stream), findings=call(work.findings))

        site.as_left = look(released.call)
        site.as_found = look(lambda function: function())
        site.as_migrated = look(released.call)
        probe.release("running", "parent")
        site.start_worker("--queues", "celery,mail,lossy", concurrency=2)
        yield site


@pytest.fixture
def site(_upgraded):
    _upgraded.activate()
    yield _upgraded
    assert vega.check() == []


def left(site, name):
    """A chain's last step has no row until it is started."""
    task_id = site.ids[name]
    until(lambda: site.sql("SELECT 1 FROM vega_tasks WHERE id = :id", id=task_id), f"a row for {name!r}")
    return vega.handle(task_id)


def test_work_was_left_in_every_state(site):
    assert {it["state"] for it in site.as_left.tasks.values()} == set(State)


def test_it_is_read_as_the_released_code_read_it(site):
    assert site.as_found.tasks == site.as_left.tasks
    assert site.as_found.stream[0] == site.as_left.stream[0]
    assert site.as_found.findings == site.as_left.findings == []


def test_the_released_code_reads_the_same_after_the_migration(site):
    assert site.as_migrated.tasks == site.as_left.tasks
    assert site.as_migrated.findings == []


def test_outcomes_keep_their_details(site):
    success = left(site, "success").snapshot()
    assert (success.label, success.meta) == ("Order 42", {"user": 7})
    assert work.plain(success.progress) == {"done": 2, "total": 3, "message": "packed jam", "extra": {"shelf": 7}}
    with pytest.raises(ValueError, match="no stock"):
        left(site, "error").get(timeout=PATIENCE)
    assert left(site, "cancelled").snapshot().reason == "abort"
    assert left(site, "cancelled by its dependency").snapshot().cause_id == site.ids["error"]
    merged = left(site, "tolerant join").get(timeout=PATIENCE)
    assert (merged["good"], repr(merged["bad"].error)) == (1, "ValueError('it broke')")


@pytest.mark.parametrize("name", VALUES)
def test_it_ends_with_its_value(site, name):
    assert left(site, name).get(timeout=PATIENCE) == VALUES[name]


def test_a_running_task_is_recovered_and_keeps_its_key_meanwhile(site):
    keyed = reaches(left(site, "keyed"), "success")
    assert probe.notes("running") == [1, 2]
    assert left(site, "running").snapshot().finished_at <= keyed.started_at


def test_a_recovered_parent_finds_its_children(site):
    reaches(left(site, "parent"), "success")
    first, second = probe.notes("parent")
    assert second == first
    assert len(probe.notes("parent's children")) == CHILD_RUNS


def test_an_accepted_cancel_and_an_expiry_hold(site):
    reaches(left(site, "cancelling"), "cancelled")
    assert probe.notes("cancelling") == [1]
    assert reaches(left(site, "expired"), "cancelled").attempt == 0


def test_a_failing_join_is_compensated(site):
    with pytest.raises(JoinFailed):
        left(site, "compensated").get(timeout=PATIENCE)
    assert probe.noted("compensation") == [{"charge": 59, "stock": "failed"}]


def test_links_and_errbacks_follow(site):
    assert probe.noted("link of the returned handle") == [5]
    assert probe.noted("link of the chain") == [5]
    assert probe.noted("link of the sent chain") == [2]
    assert probe.noted("errback") == [site.ids["errback"]]


def test_failed_runs_are_resumed(site):
    probe.note("mended")
    assert left(site, "failed task").resume().get(timeout=PATIENCE) == "mended"
    assert probe.noted("link of the failed task") == ["mended"]
    assert left(site, "failed join").resume().get(timeout=PATIENCE) == [1, "mended"]
    assert probe.notes("charges") == [1]
    assert left(site, "failed before its then").resume().get(timeout=PATIENCE) == AS_ASKED
    assert left(site, "failed parent").resume().get(timeout=PATIENCE) == "mended"
    assert len(probe.notes("failed parent's children")) == CHILD_RUNS


def test_the_commands_explain_it(site):
    for name in ("failed join", "compensated", "far off"):
        for command in ("show", "why", "timeline", "events", "tree"):
            assert commands.run(site, command, site.ids[name])


def test_nothing_is_left_but_what_is_not_due_and_the_past_stands(site):
    def unfinished():
        return [it.id for it in vega.find(state=UNFINISHED)]

    until(lambda: unfinished() == [site.ids["far off"]], lambda: f"these to end: {vega.find(state=UNFINISHED)}")
    now = work.read()
    for task_id, before in site.as_left.tasks.items():
        assert now[task_id]["events"][: len(before["events"])] == before["events"]
        if before["finished_at"] or task_id == site.ids["far off"]:
            assert {**now[task_id], "resumed_as": None, "events": before["events"]} == before


def test_a_cursor_of_the_released_code_goes_on(site):
    reaches(left(site, "sent"), "success")
    earlier, cursor = site.as_left.stream
    later, _ = work.stream(cursor)
    history = [event for event in earlier + later if event["task_id"] == site.ids["sent"]]
    assert [event["state"] for event in history] == ["idle", "queued", "running", "success"]
