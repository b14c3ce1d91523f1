"""What the commands say of tasks that are held back, and `vega pause`. The test itself plays the worker."""

# ruff: noqa: F811

import json
import pickle
import re

import pytest

from tests.cli.test_scale import counting
from tests.cli.test_why import children, start, why  # noqa: F401
from tests.support import by_hand, vega
from tests.support.commands import invoke, report, run
from tests.support.stock import echo
from vega_celery import HeldBy
from vega_celery.inspection import fleet
from vega_celery.store.reads import flow

HOURLY = {"throttle": "1/h", "throttle_key": "crm"}
UNPAUSE = "`vega unpause celery` ends the pause"
PAUSED = 'the queue "celery", which was paused T ago'
on_sqlite = pytest.mark.parametrize("bare", ["sqlite"], indirect=True)


def fill_the_places():
    """One process has three places for tasks with a fair key."""
    for _ in range(3):
        start("Sent", fair_key="early")


def test_why_gives_the_pause_and_what_follows_it(bare, why):
    sent, later = start("Sent"), start("Later", countdown=7200)
    vega.pause("celery")
    first = start("First")
    join = vega.map(echo, range(70))
    assert bare.sql("SELECT id FROM vega_parcels")
    branches = children(join)
    branch, cancelled = branches[20], branches[3]
    cancelled.cancel()
    last, fair = start("Last"), start("Fair", fair_key="acme")
    assert why(sent) == f"Sent waits in {PAUSED}. {UNPAUSE}"
    assert why(later) == f"Later is not due for another T, in {PAUSED}. {UNPAUSE}"
    assert why(first) == f"First is held back in {PAUSED} (none ahead). {UNPAUSE}"
    assert why(last) == f"Last is held back in {PAUSED} (about 70 ahead). {UNPAUSE}"
    assert why(fair) == f"Fair is held back in {PAUSED} (about 71 ahead). {UNPAUSE}"
    assert branch.snapshot().held_by is HeldBy.PAUSE and "(about 20 ahead)" in why(branch)
    assert report(bare, "flow")["paused"][0]["waiting"] == 72

    run(bare, "unpause", "celery")  # with no app, the release is left to the workers
    assert why(first) == 'First is about to be released to the queue "celery" (none ahead)'
    assert "about to be released" in run(bare, "show", branch.id)
    assert report(bare, "flow")["held_back"] == {"pause": 0, "throttle": 0, "turn": 72}
    bare.sql("UPDATE vega_workers SET queues = '[]'")
    unserved = 'to the queue "celery", which no live worker serves (none ahead)'
    assert why(first) == f"First waits for a worker to release it {unserved}"
    vega.pause("celery")
    assert why(sent).startswith(f"Sent waits in {PAUSED} and which no live worker serves.")


def test_why_gives_the_throttle_and_when_it_has_room(bare, why):
    sent, first, second = (start(label, **HOURLY) for label in ("Sent", "First", "Second"))
    throttled = 'is held back by its throttle of 1/h for the key "crm", which has room'
    assert why(first) == f"First {throttled} after its queued tasks (none ahead)"
    by_hand.claim(sent)
    assert why(second) == f"Second {throttled} in T (about 1 ahead)"
    assert re.search(r"has room in (59m|1h00m)", run(bare, "why", second.id))
    elsewhere = start("Mail", queue="mail", **HOURLY)
    assert why(elsewhere).endswith('(about 2 ahead), in the queue "mail", which no live worker serves')
    bare.sql("UPDATE vega_claim_log SET at = at - 7200")
    bare.sql("UPDATE vega_throttles SET at = at - 7200")
    assert why(first) == f"First {throttled} now (none ahead)"


def test_why_counts_the_turns_before_a_task(bare, why, monkeypatch):
    by_hand.claim(start("Sent", **HOURLY))
    stuck = start("Stuck", fair_key="stuck", **HOURLY)
    fill_the_places()
    large = [start("Large", fair_key="large") for _ in range(5)]
    small = [start("Small", fair_key="small") for _ in range(2)]
    start("Gone", fair_key="gone").cancel()
    turn = 'is held back until the turn of its fair key "small" in the queue "celery"'
    assert why(small[0]) == f"Small {turn} (about 1 ahead, 1 other fair key waiting)"
    ahead = [re.search(r"(\w+) ahead", why(it))[1] for it in (large[0], large[1], small[1], large[4])]
    assert ahead == ["none", "2", "3", "6"]
    assert [it.snapshot().held_by for it in (stuck, small[0])] == [HeldBy.THROTTLE, HeldBy.TURN]
    monkeypatch.setattr(flow, "MOST_COUNTED", 5)
    assert "(5 or more ahead" in why(large[4])


def test_a_task_that_holds_its_key_and_is_held_back_is_not_in_the_keys_line(bare, why):
    vega.pause("celery")
    holder, waiter = start("Holder", key="k"), start("Waiter", key="k")
    assert why(waiter).startswith(f'Waiter waits for the key "k", held by Holder, which is held back in {PAUSED}')
    ((key,), _) = fleet.held_keys(vega.runtime, 12)
    assert (key.waiting, [it.id for it in key.next]) == (1, [waiter.id])
    assert [it.snapshot().held_by for it in (holder, waiter)] == [HeldBy.PAUSE, None]
    waiting, holding = run(bare, "ls").splitlines()[1:]
    assert waiting.endswith("waits for key k") and holding.endswith("paused in queue celery")


def test_a_snapshot_has_the_throttle_and_the_keys_from_one_statement(bare, monkeypatch):
    by_hand.report_for_duty()
    parent = start("Parent", fair_key="acme", **HOURLY)
    by_hand.claim(parent)
    child = start("Child", parent=parent, **HOURLY)
    with counting(monkeypatch) as reads:
        snapshot = child.snapshot()
    assert len(reads) == 1
    assert (snapshot.throttle, snapshot.throttle_key, snapshot.fair_key) == ("1/h", "crm", "acme")
    assert [node.snapshot.held_by for node in parent.tree().walk()] == [None, "throttle"]
    assert vega.find(label="Child") == [snapshot] == [pickle.loads(pickle.dumps(snapshot))]
    assert "throttled to 1/h for crm" in run(bare, "tree", parent.id)
    assert "throttle      1/h\nthrottle key  crm\nfair key      acme\n" in run(bare, "show", child.id)
    assert report(bare, "show", child.id)["held_by"] == "throttle"


def test_flow_lists_the_largest_and_counts_the_rest(bare, why):
    assert invoke("--database", bare.url, "flow").stderr == "No queue is paused, and no task is held back.\n"
    by_hand.claim(start("Sent", **HOURLY))
    throttled = [start("T", **HOURLY) for _ in range(2)]
    fill_the_places()
    odd = "[red]\x1b[2J"
    fair = [start("F", fair_key=key) for key in ("small", odd, odd, odd, "tiny")]
    vega.pause("mail")
    start("M", queue="mail")
    assert [re.sub(r"\b\d[\d.dhm]*[smh]\b", "T", it).split() for it in run(bare, "flow", "-n", "1").splitlines()] == [
        it.split()
        for it in rf"""PAUSED QUEUE  WAITING  SINCE
            mail  1  T ago

            THROTTLE KEY  WAITING  RATE  ROOM  OLDEST
            crm  2  1/h  in T  {throttled[0].id}

            FAIR KEY  WAITING  QUEUE  OLDEST
            [red]\x1b[2J  3  celery  {fair[1].id}
            … 2 more keys, with 2 waiting

            8 tasks are held back: 1 by a pause, 2 by a throttle, 5 for a turn.""".splitlines()
    ]
    keys = report(bare, "flow", "-n", "0")["fair_keys"]
    assert (keys["count"], keys["waiting"], [it["key"] for it in keys["largest"]]) == (3, 5, [odd, "small", "tiny"])


def test_pause_and_unpause_say_what_changed(bare, why):
    assert invoke("--database", bare.url, "pause", "celery").output.startswith("Paused the queue celery.")
    waiting = echo.delay()
    assert waiting.snapshot().held_by is HeldBy.PAUSE
    again = invoke("pause", "celery", app=bare.app).output
    assert again == "The queue celery was paused already. Nothing has changed.\n"
    assert run(bare, "unpause", "CELERY").endswith("was not paused. Nothing has changed. Did you mean celery?\n")
    unpaused = json.loads(invoke("unpause", "celery", "--json", app=bare.app).stdout)
    assert unpaused == {"queue": "celery", "changed": True, "workers": 1}
    assert (waiting.snapshot().state, bare.queue_length("celery")) == ("queued", 1)


@on_sqlite
def test_pausing_a_name_that_nobody_serves_suggests_a_close_one(bare, why):
    def remark(queue):
        return invoke("--database", bare.url, "pause", queue).stderr

    assert remark("celry") == "No live worker serves the queue celry. Did you mean celery?\n"
    assert remark("\x1b[2J") == "No live worker serves the queue \\x1b[2J.\n"
    assert "must have 1 to" in invoke("--database", bare.url, "pause", "", code=2).stderr
    assert vega.paused() == ["\x1b[2J", "celry"]


def test_why_counts_nobody_of_a_paused_queue_as_ahead_at_a_throttle(bare, why):
    by_hand.claim(start("First", **HOURLY))
    vega.pause("other")
    for _ in range(3):
        start("Paused", queue="other", **HOURLY)
    assert "(none ahead)" in why(start("Next", **HOURLY))


def test_why_counts_no_worker_of_another_app_as_serving_the_queue(bare, why):
    fill_the_places()
    sent, held = start("Sent"), start("Held", fair_key="acme")
    assert "no live worker" not in why(sent) + why(held)
    bare.sql("UPDATE vega_workers SET app = 'another'")
    assert all('"celery", which no live worker serves' in why(handle) for handle in (sent, held))
