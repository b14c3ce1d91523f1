"""`vega.check()` finds each kind of damage, done here by hand to a store that it had found healthy."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import vega
from tests.support.faults import WIDE
from tests.support.stock import echo
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import invariants, outbox
from vega_celery.store.claims import Claimant
from vega_celery.store.flow import passes

FLOW_TABLES = ("waiters", "lines", "turns", "throttles", "passes", "claim_log", "last_claims")
TABLES = [f"vega_{name}" for name in ("tasks", "events", "waits", "parcels", "logs", *FLOW_TABLES)]
ITEMS = {"an item": "map", "a paused item": "paused map"}


def change(task_id, assignments):
    return f"UPDATE vega_tasks SET {assignments} WHERE id = '{task_id}'"


# The rule, the task that breaks it, and the damage.
DAMAGE = [
    ("state", "queued", change("queued", "state = 'paused'")),
    ("outcome", "succeeded", change("succeeded", "finished_at = NULL")),
    ("outcome", "queued", change("queued", "finished_at = 1")),
    ("outcome", "failed", change("failed", "error = NULL")),
    ("outcome", "cancelled", change("cancelled", "reason = NULL")),
    ("history", "succeeded", "DELETE FROM vega_events WHERE task_id = 'succeeded' AND what = 'success'"),
    ("history", "queued", "DELETE FROM vega_events WHERE task_id = 'queued'"),
    ("claim", "running", change("running", "live_epoch = NULL")),
    ("claim", "running", change("running", "worker_id = NULL")),
    ("claim", "succeeded", change("succeeded", "live_epoch = 1")),
    ("delivery", "queued", change("queued", "sent_at = NULL")),
    ("delivery", "timed", change("timed", "wake_at = NULL")),
    ("delivery", "an item", "DELETE FROM vega_parcels"),
    ("cascade", "queued", change("queued", "parent_id = 'cancelled'")),
    ("doom", "queued", change("queued", "doom_id = 'cancelled'")),
    ("idle", "gated branch", change("gated join", "phase = 'decided'")),
    ("parked", "dependent", "DELETE FROM vega_waits WHERE waiter_id = 'dependent'"),
    ("wait", "dependent", "UPDATE vega_waits SET target_id = 'succeeded' WHERE waiter_id = 'dependent'"),
    ("wait", "dependent", "UPDATE vega_waits SET target_id = 'gone' WHERE waiter_id = 'dependent'"),
    ("wait", "dependent", change("running", "watched = false")),
    ("counts", "join", change("join", "succeeded = 0")),
    ("counts", "join", change("join", "failed = 0")),
    ("counts", "map", change("map", "succeeded = 1")),
    ("join", "join", change("join", "total = 2")),
    ("compensation", "failed", change("failed", "compensates = true")),
    ("record", "queued", change("queued", "calls = 1")),
    ("record", "dependent", change("dependent", "calls = 0, parked_on = 0")),
    ("key-held", "succeeded", change("succeeded", "key = 'other', key_turn = 1, key_slot = 0")),
    ("key-free", "waiter", change("holder", "key_slot = NULL")),
    ("key-missing", "running", change("running", "key = 'other'")),
    ("delivery", "an item", "UPDATE vega_parcels SET sent_at = -1"),
    ("line", "throttled", "DELETE FROM vega_waiters"),
    ("line", "paused", "DELETE FROM vega_lines"),
    ("line", "second of its tenant", "UPDATE vega_lines SET head = head + 1"),
    ("line", "second of its tenant", change("second of its tenant", "fair_key = 'other'")),
    ("line", "throttled", change("throttled", "throttle_key = 'other'")),
    ("line", "paused", change("paused", "queue = 'other'")),
    ("line", "throttled", "UPDATE vega_waiters SET claims = NULL"),
    ("line", "a paused item", "UPDATE vega_parcels SET sent_at = 0"),
    ("waiter", "cancelled", "UPDATE vega_waiters SET task_id = 'cancelled' WHERE task_id = 'paused'"),
    ("waiter", "waiter", "UPDATE vega_waiters SET task_id = 'waiter' WHERE task_id = 'paused'"),
    ("waiter", "paused", "DELETE FROM vega_tasks WHERE id = 'paused'"),
    ("turn", "second of its tenant", "DELETE FROM vega_turns"),
    ("turn", "throttled", "DELETE FROM vega_throttles"),
    ("pass", "first of its tenant", "DELETE FROM vega_passes"),
    ("pass", "first of its tenant", "UPDATE vega_passes SET epoch = epoch + 1"),
    ("logs", "0", "INSERT INTO vega_logs VALUES (0, 1, 1, 1, '')"),
    ("burst", "second to begin", change("second to begin", "throttle_claims = 1")),
]


def run(task_id, ending=None, **options):
    handle = echo.apply_async(task_id=task_id, **options)
    claim = vega.runtime.apply(lambda work: attempts.claim(work, task_id, 0, Claimant(task_id, "worker", "host")))
    if ending is not None:
        vega.runtime.apply(lambda work: attempts.settle(work, task_id, claim.epoch, ending))
    return handle


def write_a_bit_of_everything():
    running, succeeded = run("running"), run("succeeded", Ending(How.RETURNED))
    run("failed", Ending(How.RAISED, b"error"))
    queued, cancelled = echo.apply_async(task_id="queued"), echo.apply_async(task_id="cancelled")
    cancelled.cancel()
    echo.apply_async(task_id="timed", countdown=3600)
    echo.apply_async(task_id="dependent", after=running)
    echo.apply_async(task_id="holder", key="k")
    echo.apply_async(task_id="waiter", key="k")
    vega.wait_all([succeeded, cancelled, queued], tolerate=1, task_id="join")
    vega.wait_all([echo.s().set(task_id="gated branch")], countdown=3600, task_id="gated join")
    vega.map(echo, range(WIDE), task_id="map")
    hold_some_back()


def hold_some_back():
    run("first to begin", throttle="2/h")
    vega.pause("paused")
    run("second to begin", throttle="2/h")
    echo.apply_async(task_id="throttled", throttle="2/h")
    echo.apply_async(task_id="paused", queue="paused")
    vega.map(echo.s().set(queue="paused"), range(WIDE), task_id="paused map")
    echo.apply_async(task_id="not due", fair_key="tenant", countdown=3600)
    for task_id in ("first of its tenant", "second of its tenant"):
        echo.apply_async(task_id=task_id, fair_key="tenant")
    echo.apply_async(fair_key="a tenant that has left its line empty").cancel()


@pytest.fixture(scope="module", params=BACKENDS)
def _kept(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("check"), request.param) as site:
        write_a_bit_of_everything()
        for table in TABLES:
            site.sql(f"CREATE TABLE kept_{table} AS SELECT * FROM {table}")
        yield site


@pytest.fixture
def store(_kept):
    _kept.activate()
    yield _kept
    for table in TABLES:
        _kept.sql(f"DELETE FROM {table}")
        _kept.sql(f"INSERT INTO {table} SELECT * FROM kept_{table}")


def test_a_healthy_store_has_no_findings(store):
    assert vega.check() == []


@pytest.mark.parametrize(("rule", "task_id", "damage"), DAMAGE, ids=[f"{rule} of {it}" for rule, it, _ in DAMAGE])
def test_damage_is_found(store, rule, task_id, damage):
    if task_id in ITEMS:
        task_id = vega.handle(ITEMS[task_id]).tree().children[0].snapshot.id
    store.sql(damage)
    assert (rule, task_id) in {(finding.rule, finding.task_id) for finding in vega.check()}


def test_a_message_that_was_passed_over_needs_no_pass(store):
    database = vega.runtime.database
    outbox.pass_over(database, [("first of its tenant", 0)])
    passes.prune(database, cutoff=float("inf"))
    assert store.sql("SELECT * FROM vega_passes") == []
    assert vega.check() == []
    assert outbox.take_overdue(database, "celery", [echo.name], (0.5, 1))[0]
    assert vega.check() == []


def test_every_finding_is_listed_and_names_its_task(store):
    store.sql(change("queued", "sent_at = NULL"))
    store.sql(change("failed", "error = NULL"))
    assert sorted(map(str, vega.check())) == [
        "failed: it is final with no time, error or reason to match",
        "queued: it is queued with no message, timer or parcel",
    ]


def test_every_rule_has_its_damage():
    assert {rule for rule, _, _ in invariants._rules()} == {rule for rule, _, _ in DAMAGE}
