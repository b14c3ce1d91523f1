"""`vega.check()` finds each kind of damage, done here by hand to a store that it had found healthy."""

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import vega
from tests.support.faults import WIDE
from tests.support.stock import echo
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import invariants
from vega_celery.store.claims import Claimant

TABLES = ("vega_tasks", "vega_events", "vega_waits", "vega_parcels")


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
]


def run(task_id, ending=None):
    handle = echo.apply_async(task_id=task_id)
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
    if task_id == "an item":
        task_id = vega.handle("map").tree().children[0].snapshot.id
    store.sql(damage)
    assert (rule, task_id) in {(finding.rule, finding.task_id) for finding in vega.check()}


def test_every_finding_is_listed_and_names_its_task(store):
    store.sql(change("queued", "sent_at = NULL"))
    store.sql(change("failed", "error = NULL"))
    assert sorted(map(str, vega.check())) == [
        "failed: it is final with no time, error or reason to match",
        "queued: it is queued with no message, timer or parcel",
    ]


def test_every_rule_has_its_damage():
    assert {rule for rule, _, _ in invariants._rules()} == {rule for rule, _, _ in DAMAGE}
