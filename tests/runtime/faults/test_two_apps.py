"""Two Celery apps on one database keep to their own rows, and one app keeps its rows under another name or address."""

from contextlib import ExitStack, closing, nullcontext
from functools import partial

import pytest
from celery import Celery

from tests.support import PATIENCE, by_hand, current, faults, probe, reaches, task, until, vega
from tests.support.faults import WIDE
from tests.support.sites import Site, embedded_conf
from tests.support.stock import echo, fail, gated, record
from vega_celery import Vega
from vega_celery.lifecycle.apps import LEASES_UNTIL_MOVED
from vega_celery.runtime import background

CONF = {"vega_lease_seconds": 0.5}


@task
def invoice(number):
    probe.note("invoiced", number)


@pytest.fixture
def another(bare):
    """Opens a site on the same store, with a broker and a result backend of its own unless they are given."""
    with ExitStack() as stack:

        def open_one(folder_name, **conf):
            folder = bare.folder / folder_name
            (folder / "results").mkdir(parents=True)
            own = {**embedded_conf(folder), **CONF, "result_backend": f"file://{folder}/results"}
            site = Site(folder, [__name__], {**own, "vega_database_url": bare.url, **conf})
            stack.enter_context(closing(site)).activate()
            return site

        yield open_one
        bare.activate()


def same_broker(site):
    return {"broker_transport": None} | {name: it for name, it in site.conf.items() if name.startswith("broker")}


def leave_work_for_upkeep(site):
    """A timer, a lost message, an unsent one and a report. Each ends in a note under "ran"."""
    site.activate()
    record.apply_async(["timer", "ran"], countdown=0.01)
    with faults.losing_messages(site):
        record.delay("lost", "ran")
        unsent = record.delay("unsent", "ran")
    site.sql("UPDATE vega_tasks SET sent_at = 0 WHERE id = :id", id=unsent.id)
    reported = echo.apply_async(link=record.s("ran"), queue="held")
    by_hand.succeed(by_hand.claim(reported), "link")
    site.take_messages("held")
    return reported


LEFT = ["link", "lost", "timer", "unsent"]


def test_neither_worker_takes_or_publishes_the_others_work(bare, another):
    shop, billing = another("shop", app_name="shop"), another("billing", app_name="billing")
    shop.activate()
    gate = gated.apply_async(["gate"], key="printer")
    reported = leave_work_for_upkeep(billing)
    record.apply_async(["dependent", "ran"], after=gate.id)
    record.apply_async(["waiter", "ran"], key="printer")
    wide = vega.map(echo, range(WIDE), after=gate.id)
    vega.wait_all([vega.handle(gate.id)], then=record.si("then", "ran"))
    with faults.losing_messages(billing):
        lost = record.delay("recovered", "ran")
    by_hand.claim(lost)

    shop.activate()
    failing = fail.apply_async(after=gate)
    billing.activate()
    vega.wait_all([vega.handle(failing.id)], compensate=record.si("compensation", "ran"))
    shop.activate()
    shop.start_worker(concurrency=1, prelude=faults.instrument)
    probe.release("gate")
    reaches(failing, "error")
    until(lambda: faults.recoveries(lost))
    faults.leases_pass(shop, 10)
    assert (probe.notes("ran"), probe.notes("sent")) == ([], [failing.id])
    assert shop.app.backend.get_state(reported.id) == "PENDING"

    billing.activate()
    billing.start_worker(concurrency=2)
    expected = sorted([*LEFT, "dependent", "waiter", "then", "recovered", "compensation"])
    assert sorted(probe.noted("ran", len(expected))) == expected
    assert wide.get(PATIENCE) == list(range(WIDE))
    until(lambda: billing.app.backend.get_result(reported.id) == "link")


def test_two_live_apps_of_one_name_are_kept_apart(bare, another):
    sites = [another("one", vega_lease_seconds=2), another("two", vega_lease_seconds=2)]
    for worker in [site.start_worker(concurrency=1, wait=False) for site in sites]:
        worker.wait_until_ready()
    for site in sites:
        site.activate()
        for _ in range(10):
            record.apply_async([site.folder.name, "ran"], countdown=0.05)
    until(lambda: len(vega.find(state="success")) == 20)
    for site in sites:
        site.activate()
        assert probe.notes("ran") == [site.folder.name] * 10


def without_stock_tasks():
    tasks = current.site.app.tasks
    for name in [name for name in tasks if name.startswith("stock.")]:
        tasks.unregister(name)


@pytest.mark.parametrize("had_a_worker", [True, False])
def test_an_idle_app_of_the_same_name_with_other_tasks_is_not_taken_over(bare, another, had_a_worker):
    mail, billing = another("mail"), another("billing")
    billing.modules.remove(__name__)
    billing.configure()
    if had_a_worker:
        billing.start_worker(concurrency=1).stop()
    leave_work_for_upkeep(billing)
    mail.activate()
    mails = mail.start_worker(concurrency=1, prelude=without_stock_tasks)
    faults.leases_pass(mail, LEASES_UNTIL_MOVED + 6)
    assert vega.find(state="error") == []
    assert "unregistered" not in mails.logs()
    billing.activate()
    billing.start_worker(concurrency=1)
    assert sorted(probe.noted("ran", 4)) == LEFT


def record_anything(*_):
    pass


@pytest.mark.parametrize("way", ["directly", "in a transaction", "by vega_track"])
def test_an_app_is_known_by_all_its_tasks_before_it_has_had_a_worker(bare, another, way):
    """It has called only a task that both apps have. Its others are not yet in Celery's registry."""
    mail = another("mail")
    billing = Celery("site", set_as_current=False)
    billing.conf.update(another("billing").conf, vega_track=["*"] if way == "by vega_track" else [])
    with closing(Vega(billing).runtime), bare.engine().connect() as connection:
        decorator = partial(billing.task, shared=False) if way == "by vega_track" else billing.vega.task
        common, *_ = (decorator(name=name)(record_anything) for name in (record.name, "charge", "refund"))
        with billing.vega.transaction(connection) if way == "in a transaction" else nullcontext():
            timed = common.apply_async(["billing's", "ran"], countdown=0.01)
        connection.commit()
        assert not billing.finalized
        mail.activate()
        mail.start_worker(concurrency=1)
        faults.leases_pass(mail, LEASES_UNTIL_MOVED + 6)
        assert probe.notes("ran") == []
        assert timed.cancel()


@pytest.mark.parametrize("change", ["name", "broker"])
def test_an_app_that_is_renamed_or_moved_keeps_its_rows(bare, another, change):
    before = another("before")
    before.start_worker(concurrency=1).stop()
    leave_work_for_upkeep(before)
    kept = {**same_broker(before), "result_backend": before.conf["result_backend"]}
    after = another("after", app_name="renamed", **kept) if change == "name" else another("after")
    worker = after.start_worker(concurrency=1)
    assert sorted(probe.noted("ran", 4)) == LEFT
    worker.logged(f"{before.vega.runtime.database.app.id} uses this database too, and counts as this app")


def test_an_app_that_changed_everything_is_named_by_the_check_and_can_be_adopted(bare, another):
    timed = (another("before", app_name="old"), record.apply_async([1], countdown=0.01))[1]
    after = another("after", app_name="new")
    after.start_worker(concurrency=1)
    [finding] = until(vega.check)
    assert (finding.task_id, finding.rule) == (timed.id, "overdue-timer")
    after.start_worker(concurrency=1, vega_adopts=[finding.problem.split(", ")[2]])
    assert timed.get(PATIENCE) == 1


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_caller_may_reach_the_broker_by_another_hostname(bare, another):
    url = bare.conf["broker_url"]
    alias = url.replace("127.0.0.1", "localhost") if "127.0.0.1" in url else url.replace("localhost", "127.0.0.1")
    caller = another("caller", **{**same_broker(bare), "broker_url": alias}, result_backend=None)
    leave_work_for_upkeep(caller)
    bare.activate()
    bare.start_worker(concurrency=1, vega_lease_seconds=3)
    assert sorted(probe.noted("ran", 4)) == LEFT


def test_a_caller_is_known_by_its_tasks_also_if_its_overdue_rows_name_none(bare, another):
    workers, caller = another("workers"), another("caller")
    gate = echo.apply_async(countdown=3600)
    timed = vega.wait_all([gate], deadline=0.01, tolerate=1)
    workers.activate()
    workers.start_worker(concurrency=1)
    caller.activate()
    reaches(timed, "success")


def test_a_caller_is_known_by_a_commit_that_follows_a_rollback_and_that_it_does_not_outlive(bare, another, monkeypatch):
    workers, caller = another("workers"), another("caller")
    monkeypatch.setattr(background, "call_later", lambda *_: None)
    with caller.engine().connect() as connection:
        for end in (connection.rollback, connection.commit):
            with vega.transaction(connection):
                record.delay(end.__name__, "ran")
            end()
    workers.activate()
    workers.start_worker(concurrency=1)
    assert probe.noted("ran") == ["commit"]


def test_a_caller_that_differs_in_everything_is_known_by_its_first_message(bare, another):
    workers = another("workers")
    (bare.folder / "alias").symlink_to(workers.folder)
    caller = another("caller", app_name="web", broker_url=f"sqlite:///{bare.folder}/alias/broker.sqlite3")
    leave_work_for_upkeep(caller)
    echo.delay()
    workers.activate()
    workers.start_worker(concurrency=1)
    assert sorted(probe.noted("ran", 4)) == LEFT


def test_rows_with_no_app_are_any_workers_and_the_bare_command_keeps_a_rows_app(bare, another):
    site = another("shop", app_name="shop")
    leave_work_for_upkeep(site)
    site.sql("UPDATE vega_tasks SET app = NULL")
    cancelled = record.apply_async(["resumed", "ran"], countdown=3600)
    with closing(Vega(Celery("vega", set_as_current=False), bare.url).runtime) as command:
        command.has_broker = False
        command.app.vega.handle(cancelled.id).cancel()
        resumed = command.app.vega.handle(cancelled.id).resume()
    assert len(set(site.sql("SELECT app FROM vega_tasks WHERE id IN (:a, :b)", a=cancelled.id, b=resumed.id))) == 1
    site.start_worker(concurrency=1)
    assert sorted(probe.noted("ran", 5)) == sorted([*LEFT, "resumed"])


@pytest.mark.parametrize(("name", "billing_is_up"), [("mail", True), ("mail", False), ("billing", False)])
def test_an_app_on_the_same_broker_does_not_send_the_links_of_anothers_join(bare, another, name, billing_is_up):
    shared = {**same_broker(bare), "result_backend": None}
    billing = another("billing", app_name="billing", task_default_queue="billing", **shared)
    mail = another("mail", app_name=name, task_default_queue="mail", **shared)
    mail.modules.remove(__name__)
    mails = mail.start_worker(concurrency=1, prelude=without_stock_tasks)
    billing.activate()
    if billing_is_up:
        billing.start_worker(concurrency=1)
    for number in range(10):
        vega.wait_all([echo.s().set(queue="nobody")], tolerate=1, deadline=0.01, link=invoice.si(number))
    if not billing_is_up:
        until(lambda: len(vega.find(state="success")) == 10)
        faults.leases_pass(mail, LEASES_UNTIL_MOVED + 2)
        billing.start_worker(concurrency=1)
    assert sorted(probe.noted("invoiced", 10)) == list(range(10))
    assert "unregistered" not in mails.logs()
