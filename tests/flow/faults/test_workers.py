"""Flow control from the call to the result, on a real worker."""

from celery import Celery

from tests.flow.floor import HELD, assert_within, claim_times, state
from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.joined import WIDE
from tests.support.stock import echo, gated, record


@task(bind=True, throttle="4/200ms", throttle_key="crm-{account}", fair_key="{tenant}")
def push(self, tenant, account, contact, retries=0):
    if self.request.retries < retries:
        raise self.retry(countdown=0)
    return contact


@task(throttle="1/h")
def hourly():
    probe.note("hourly")


@task(throttle="1000/s", rate_limit="1/h")
def limited_twice():
    probe.note("limited")


@task(bind=True, throttle="1000/s", throttle_key="backs-off", fair_key="old")
def backs_off(self):
    raise self.retry(countdown=0, throttle="1/h", fair_key="new")


@task(tracked=False)
def untracked():
    probe.note("untracked")


def test_a_backlog_with_retries_is_worked_off_within_the_limit(site):
    joins = [vega.wait_all(push.s(tenant, "eu", number, retries=number % 2) for number in range(6)) for tenant in "ab"]
    assert [join.get(PATIENCE) for join in joins] == [list(range(6))] * 2
    times = claim_times(site, "crm-eu")
    assert len(times) == 18
    assert_within(times, 4, 0.2)


def test_a_retry_waits_for_the_rate_that_it_was_given(site):
    handle = backs_off.delay()
    until(lambda: handle.snapshot().attempt and state(handle) in (HELD, "error"))
    held = handle.snapshot()
    handle.cancel()
    assert (held.attempt, held.throttle, held.throttle_key, held.fair_key) == (1, "1/h", "backs-off", "new")


def test_a_key_that_is_alone_gets_every_process_and_a_new_tenant_overtakes_its_backlog(site):
    backlog = vega.wait_all([gated.s("gate")] * WIDE, fair_key="large")
    probe.noted("gate", 8)
    new = record.apply_async(["new", "gate"], fair_key="small")
    assert len(probe.notes("gate")) == 8
    probe.release("gate")
    backlog.get(PATIENCE), new.get(PATIENCE)
    # Ahead of it were the tasks that ran, and at most five messages for each process and one turn.
    released = site.sql("SELECT task_id FROM vega_events WHERE what = 'queued' ORDER BY at DESC LIMIT :n", n=WIDE + 1)
    assert released[::-1].index((new.id,)) <= 8 + 5 * 8 + 1


def test_a_message_with_no_row_gets_the_decorators_throttle(site):
    with Celery(set_as_current=False) as plain:
        plain.conf.update({name: value for name, value in site.conf.items() if name.startswith("broker")})
        plain.send_task(hourly.name), plain.send_task(hourly.name)
    until(lambda: sorted(str(it.state) for it in vega.find(name=hourly.name)) == [HELD, "success"])
    assert probe.notes("hourly") == [None]


def test_a_pause_stops_tracked_tasks_that_the_worker_has_already_and_no_others(site):
    running = [gated.delay("gate") for _ in range(8)]
    probe.noted("gate", 8)
    received, wide = record.delay("received"), vega.map(record, range(WIDE))
    vega.pause("celery")
    try:
        later = record.delay("later")
        untracked.delay()
        probe.release("gate")
        assert [handle.get(PATIENCE) for handle in running] == ["gate"] * 8
        probe.noted("untracked")
        until(lambda: len(vega.find(state=HELD, limit=None)) == WIDE + 2, "every message to be refused")
        assert (probe.notes("record"), state(later)) == ([], HELD)
    finally:
        vega.unpause("celery")
    assert (wide.get(PATIENCE), received.get(PATIENCE), later.get(PATIENCE)) == (list(range(WIDE)), "received", "later")
    assert len(probe.notes("record")) == WIDE + 2
    assert path(received) == ["idle", "queued", HELD, "queued", "running", "success"]


def test_no_item_of_a_running_map_begins_once_pause_has_returned(site):
    join = vega.wait_all([gated.s("item")] * WIDE)
    probe.noted("item", 8)
    vega.pause("celery")
    try:
        probe.release("item")
        until(lambda: not vega.find(state=["queued", "running"]), "the items to end or be held back")
        assert len(probe.notes("item")) == 8
    finally:
        vega.unpause("celery")
    assert len(join.get(PATIENCE)) == len(probe.notes("item")) == WIDE


def test_celerys_rate_limit_still_holds_on_the_worker(site):
    first, second = limited_twice.delay(), limited_twice.delay()
    reaches(first, "success")
    echo.delay().get(PATIENCE)
    assert (state(second), probe.notes("limited")) == ("queued", [None])
