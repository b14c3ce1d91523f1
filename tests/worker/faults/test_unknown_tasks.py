"""In a rolling deploy, a task that only the new worker knows is left for that worker."""

import pytest
from celery.exceptions import NotRegistered
from sqlalchemy import NullPool

from tests.cli.flows import why
from tests.support import PATIENCE, app, by_hand, commands, current, faults, probe, reaches, task, until, vega
from tests.support.current import workflow
from tests.support.faults import WIDE
from tests.support.stock import echo, fail, gated, record
from tests.web.test_metrics import scraper
from vega_celery import NotResumable
from vega_celery.runtime import codec
from vega_celery.settle import attempts, step
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import reports

CONF = {"vega_lease_seconds": 1}


@task
def new(value=None, *rest):
    probe.note("new", value)
    return value


@task(store_errors_even_if_ignored=True, ignore_result=True)
def new_with_options():
    pass


@task(key="account-{account}", throttle="1000/s", fair_key="{account}", max_recoveries=2)
def new_with_a_key(account):
    return gated(f"gate {account}")


@task(key="account-{account}")
def holds_the_key(account):
    return gated("holder")


def old_code():
    for added in (new.name, new_with_options.name, new_with_a_key.name):
        current.site.app.tasks.unregister(added)
    take_reports = reports.take_due
    reports.take_due = lambda *args, **kwargs: (take_reports(*args, **kwargs), probe.note("looked"))[0]


@pytest.fixture
def site(bare, tmp_path):
    (tmp_path / "results").mkdir()
    bare.configure(result_backend=f"file://{tmp_path}/results")
    return bare


def start_both(site, *arguments):
    old = site.start_worker(*arguments, concurrency=2, prelude=old_code, wait=False)
    fresh = site.start_worker(concurrency=1, prelude=faults.instrument)
    until(lambda: len(site.sql("SELECT id FROM vega_workers")) == 2)
    return old.wait_until_ready(), fresh


def test_calls_of_every_kind_wait_for_the_worker_that_knows_them(site):
    start_both(site, "--queues", "celery,old")
    gated.apply_async(["busy"], queue="celery")
    calls = [new.delay(number) for number in range(20)]
    joins = [vega.map(new, range(WIDE)), vega.wait_all([echo.s(1)], then=new.s())]
    vega.wait_all([fail.s()], compensate=new.si("compensation"))
    for _ in range(4):
        echo.apply_async(["link"], link=new.s(), queue="old")
    faults.leases_pass(site, 1)
    probe.release("busy")
    assert [handle.get(PATIENCE) for handle in calls + joins] == [*range(20), list(range(WIDE)), [1]]
    until(lambda: (probe.notes("new").count("link"), probe.notes("new").count("compensation")) == (4, 1))
    assert "Received unregistered task" not in site.workers[0].logs()


def test_they_do_not_go_round_while_that_worker_is_busy(site):
    fresh = site.start_worker("--prefetch-multiplier", "1", concurrency=1, prelude=faults.instrument)
    gated.delay("busy")
    probe.noted("busy")
    site.start_worker(concurrency=1, prelude=old_code)
    calls = [new.delay(number) for number in range(20)]
    faults.leases_pass(site, 6)
    assert len(probe.notes("sent")) <= 2
    assert {app.backend.get_state(handle.id) for handle in calls} == {"PENDING"}
    assert site.sql("SELECT id FROM vega_tasks WHERE backoff IS NOT NULL") == []
    probe.release("busy")
    assert [handle.get(PATIENCE) for handle in calls] == list(range(20))
    assert {handle.snapshot().worker for handle in calls} == {fresh.hostname()}


def test_it_fails_once_no_worker_of_its_queue_has_known_it_for_some_leases(site):
    site.start_worker("--queues", "other", concurrency=1, wait=False)
    site.start_worker(concurrency=1, prelude=old_code)
    handle = new.delay()
    with pytest.raises(NotRegistered):
        handle.get(PATIENCE)
    ended = handle.snapshot()
    assert (ended.finished_at - ended.created_at).total_seconds() >= 4
    until(lambda: app.backend.get_state(handle.id) == "FAILURE")
    nobodys = app.send_task("nobody.has.this")
    until(lambda: app.backend.get_state(nobodys.id) == "FAILURE")


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_so_it_does_if_its_row_was_locked_when_its_message_came(site):
    handle = new.delay()
    with site.engine(poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("SELECT FROM vega_tasks FOR UPDATE")
        site.start_worker(concurrency=1, prelude=old_code).logged("leaves it for one that does")
        faults.leases_pass(site, 1)
    assert isinstance(reaches(handle, "error").error, NotRegistered)


def test_so_it_does_if_its_message_was_lost_or_never_sent(site):
    with faults.losing_messages(site):
        lost = [new.delay(), vega.map(new, range(WIDE))]
    unsent = new.apply_async(countdown=3600)
    unsent.cancel()
    resumed = vega.handle(commands.report(site, "resume", unsent.id)["id"])
    site.start_worker(concurrency=1, prelude=old_code)
    for handle in (*lost, resumed):
        reaches(handle, "error")
    until(lambda: vega.count(name=new, error="NotRegistered") == WIDE + 2)


@task(bind=True)
def replaced(self, name):
    return self.replace(echo.s("replaced") | app.signature(name))


def test_a_later_step_that_no_worker_knows_any_more_gets_a_row_and_is_resumed(site):
    old = site.start_worker(concurrency=1, prelude=old_code)
    last = (echo.s("chain") | new.s() | echo.s()).delay()
    echo.apply_async(["later"], link=new.s().set(countdown=3600))
    parent = replaced.delay(new.name)
    reaches(parent, "error")
    until(lambda: vega.count(name=new.name, error="NotRegistered") == 2)
    until(lambda: app.backend.get_state(last.id) == "FAILURE")
    assert [it.state for it in vega.find(name=new.name) if it.error is None] == ["queued"]
    assert "Received unregistered task" not in old.logs()
    old.stop()
    site.start_worker(concurrency=1)
    assert vega.resume(error="NotRegistered").done == 2
    assert parent.resume().get(PATIENCE) == "replaced"
    until(lambda: app.backend.get_state(last.id) == "SUCCESS")
    assert sorted(probe.notes("new")) == ["chain", "replaced"]


def test_such_a_row_gets_the_options_of_its_decorator_before_it_runs(site):
    old = site.start_worker(concurrency=1, prelude=old_code)
    echo.apply_async(["a"], link=new_with_a_key.s())
    echo.apply_async([None], link=new_with_a_key.s("one too many"))
    until(lambda: vega.count(name=new_with_a_key, state="error") == 2)
    old.stop()
    holds_the_key.delay("a")
    site.start_worker(concurrency=2)
    probe.noted("holder")
    assert vega.resume(error="NotRegistered").done == 2
    until(lambda: vega.count(name=new_with_a_key, error="TypeError"))
    (waiter,) = until(lambda: vega.find(state="parked:coordinator", key="account-a"), lambda: probe.notes("gate a"))
    columns = "throttle_claims, fair_key, max_recoveries"
    assert site.sql(f"SELECT {columns} FROM vega_tasks WHERE id = :id", id=waiter.id) == [(1000, "a", 2)]
    probe.release("holder", "gate a")
    assert (vega.handle(waiter.id).get(PATIENCE), probe.notes("gate a")) == ("gate a", [1])


@workflow(queue="flows")
def order(how):
    echo.apply_async(["charged"], undo=record.s("refund")).get()
    if how == "task":
        return new.delay("task").get()
    return (vega.map(new, range(WIDE)) if how == "map" else vega.wait_all([echo.s(1)], then=new.s())).get()


def test_the_tasks_of_a_workflow_are_held_so_that_nothing_is_undone(site):
    site.start_worker("--queues", "flows", concurrency=2, wait=False)
    old = site.start_worker(concurrency=1, prelude=old_code)
    runs = [order.delay(how) for how in ("task", "map", "then")]
    given_up = order.delay("task")
    others = "SELECT name, state, sent_at, worker_id, rides FROM vega_tasks WHERE is_held IS NULL"
    until(lambda: vega.count(held=True) == WIDE + 3, lambda: site.sql(others))
    assert [(it.name, it.type, it.is_held) for it in vega.errors(name=new)] == [(new.name, "NotRegistered", True)]
    assert "is held by NotRegistered" in (said := why(site, runs[0].id)) and "sends it again" in said
    assert scraper(site)()["vega_held_workflows", new.name] == WIDE + 3
    assert (probe.notes("refund"), vega.check()) == ([], [])
    with pytest.raises(NotResumable) as refused:
        runs[0].resume()
    held_id = refused.value.instead
    too_early = vega.handle(held_id).resume()
    assert too_early.id == held_id
    until(lambda: too_early.snapshot().is_held)
    given_up.cancel()
    probe.noted("refund")
    assert vega.count(held=True) == WIDE + 2
    old.stop()
    assert commands.run(site, "resume", held_id) == f"Sending again {held_id}, which was held.\n"
    site.start_worker(concurrency=2)
    assert vega.resume(error="NotRegistered").done == WIDE + 1
    assert [run.get(PATIENCE) for run in runs] == ["task", list(range(WIDE)), [1]]
    assert (probe.notes("refund"), vega.errors(), len(probe.notes("new"))) == (["charged"], [], WIDE + 2)


def test_a_worker_that_does_not_say_what_it_knows_may_know_it(site):
    by_hand.report_for_duty()
    site.sql("""UPDATE vega_workers SET queues = '["celery"]', tasks = NULL, app = NULL""")
    site.start_worker(concurrency=1, prelude=old_code)
    handle = new.delay()
    faults.leases_pass(site, 6)
    assert handle.snapshot().state == "queued"
    site.sql("DELETE FROM vega_workers WHERE id = :id", id=by_hand.WORKER_ID)
    reaches(handle, "error")


def test_its_report_is_left_to_a_worker_that_knows_it(site):
    site.configure(vega_lease_seconds=30)
    _, fresh = start_both(site)
    faults.freeze(site, fresh.pid)
    handle = new_with_options.apply_async(queue="held")
    failure = Ending(How.RAISED, codec.encode_error(ValueError(), "json"))
    claim = by_hand.claim(handle)
    step.apply(vega.runtime.database, lambda work: attempts.settle(work, handle.id, claim.epoch, failure))
    probe.noted("looked", 2)
    fresh.thaw()
    until(lambda: app.backend.get_state(handle.id) == "FAILURE")
