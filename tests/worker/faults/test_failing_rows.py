"""A row that upkeep keeps failing on is backed off, then given up with an event, and holds up no other."""

import pytest

from tests.support import PATIENCE, by_hand, current, faults, path, probe, reaches, until, vega
from tests.support.stock import echo, gated
from vega_celery import VegaError
from vega_celery.settle import attempts, cancelling, forgetting, timers
from vega_celery.store import workers
from vega_celery.store.database import Database

CONF = {"vega_lease_seconds": 0.5}
only_postgres = pytest.mark.parametrize("bare", ["postgres"], indirect=True)


def given_up(handle):
    return [event.reason for event in handle.events() if event.type == "task:given-up"]


def poison(module, name, id_in):
    original = getattr(module, name)

    def checked(work, subject, *rest):
        task_id = id_in(subject)
        if task_id.startswith("poisoned"):
            probe.note("failures", task_id)
            if not probe.notes("mended"):
                raise RuntimeError("a bug")
        return original(work, subject, *rest)

    setattr(module, name, checked)


def poison_every_job():
    poison(timers, "_wake", lambda row: row.id)
    poison(attempts, "settle", str)
    poison(forgetting, "_erase", lambda row: row.id)
    poison(cancelling, "drop", str)


def count_timers():
    poison_every_job()
    wake = timers.wake
    timers.wake = lambda work, ids: probe.note("batches", len(ids)) or wake(work, ids)


def test_every_job_gives_up_its_own_row_and_no_other(bare):
    timed = echo.apply_async(task_id="poisoned timer", countdown=0.01, key="k")
    dependent = echo.apply_async(after=timed)
    join = vega.wait_all([echo.s().set(queue="held")], deadline=0.01, task_id="poisoned deadline")
    with bare.engine().begin() as connection, vega.transaction(connection):
        staged = echo.apply_async(task_id="poisoned start")
        vars(connection)["vega_pending"].ids.clear()  # as if its caller had died at the commit
    lost, recovered = echo.apply_async(task_id="poisoned claim"), echo.apply_async(["recovered"])
    by_hand.claim(lost), by_hand.claim(recovered)
    forgotten = echo.apply_async(task_id="poisoned forget", queue="held")
    forgotten.forget()
    with faults.losing_messages(bare):
        unreadable = echo.apply_async(task_id="poisoned message", serializer="pickle")
    healthy = echo.apply_async(["due"], countdown=0.02)
    bare.start_worker(concurrency=1, prelude=poison_every_job)

    assert (healthy.get(PATIENCE), recovered.get(PATIENCE)) == ("due", "recovered")
    for handle, job in (
        (timed, "timer"),
        (join, "timer"),
        (staged, "timer"),
        (lost, "recovery"),
        (unreadable, "message"),
    ):
        with pytest.raises(VegaError, match=f"its {job} kept failing.*RuntimeError: a bug"):
            handle.get(PATIENCE)
        assert given_up(handle) == [job]
    assert dependent.when_cancelled(PATIENCE) == "dep-failure"
    assert path(vega.handle(join.tree().children[0].snapshot.id))[-1] == "cancelled"
    assert until(lambda: given_up(forgotten)) == ["forget"]
    assert forgotten.snapshot().state == "queued"
    assert probe.notes("failures").count(timed.id) <= 10
    assert bare.sql("SELECT * FROM vega_setbacks") == []


def test_a_row_that_works_on_a_later_try_is_not_given_up_and_batches_are_small(bare):
    bare.configure(vega_lease_seconds=5)
    timed = echo.apply_async([1], task_id="poisoned", countdown=0.01)
    others = [echo.apply_async(countdown=0.01, queue="held") for _ in range(60)]
    bare.start_worker(concurrency=1, prelude=count_timers)
    until(lambda: bare.sql("SELECT * FROM vega_setbacks"))
    probe.note("mended")
    assert timed.get(PATIENCE) == 1
    until(lambda: not bare.sql("SELECT * FROM vega_setbacks"))
    until(lambda: bare.queue_length("held") == len(others))
    assert (given_up(timed), max(probe.notes("batches"))) == ([], 16)


def test_a_task_whose_backup_is_given_up_runs_on(bare):
    bare.start_worker(concurrency=2, prelude=poison_only_timers)
    join = vega.wait_all([gated.s("slow").set(task_id="poisoned")], backup_after=0.01)
    until(lambda: given_up(vega.handle("poisoned")))
    probe.release("slow")
    assert join.get(PATIENCE) == ["slow"]


def poison_only_timers():
    poison(timers, "_wake", lambda row: row.id)


def slow_down_updates(site, of):
    """Ending those rows takes longer than the server's limit, as ending a huge map does."""
    site.sql(
        "CREATE FUNCTION slowly() RETURNS trigger AS "
        "$$ BEGIN IF current_setting('statement_timeout') <> '0' THEN PERFORM pg_sleep(60); END IF; RETURN NEW; END $$ "
        "LANGUAGE plpgsql"
    )
    site.sql(f"CREATE TRIGGER slowly BEFORE UPDATE ON vega_tasks FOR EACH ROW WHEN ({of}) EXECUTE FUNCTION slowly()")
    [(name,)] = site.sql("SELECT current_database()")
    site.sql(f"ALTER DATABASE \"{name}\" SET statement_timeout = '700ms'")


@only_postgres
def test_a_deadline_that_exceeds_the_statement_timeout_stops_no_other_timer(bare):
    join = vega.map(echo.s().set(queue="held"), range(faults.WIDE), deadline=0.01, task_id="huge")
    healthy = echo.apply_async(["due"], countdown=0.02)
    slow_down_updates(bare, "OLD.parent_id = 'huge'")
    bare.start_worker(concurrency=1)
    assert healthy.get(PATIENCE) == "due"
    with pytest.raises(VegaError, match="statement timeout"):
        join.get(PATIENCE)
    assert given_up(join) == ["timer"]


@only_postgres
def test_hundreds_of_timers_that_fail_slowly_do_not_starve_a_later_one(bare):
    for number in range(250):
        echo.apply_async(task_id=f"slow {number}", countdown=0.01)
    slow_down_updates(bare, "OLD.id LIKE 'slow%'")
    bare.start_worker(concurrency=1)
    assert [echo.apply_async([number], countdown=0.01).get(PATIENCE) for number in range(2)] == [0, 1]
    assert len(bare.sql("SELECT * FROM vega_setbacks")) < 200
    bare.workers[0].kill()
    bare.is_damaged = True


def cut_off_timers():
    def unreachable(work, row):
        probe.note("outages")
        if not probe.notes("mended"):
            workers.uptime(down())
        wake(work, row)

    wake, timers._wake = timers._wake, unreachable


def down():

    return Database(f"postgresql:///none?host={current.site.folder}")


def test_an_outage_never_counts(bare):
    timed = echo.apply_async([1], countdown=0.01)
    bare.start_worker(concurrency=1, prelude=cut_off_timers)
    probe.noted("outages", 12)
    assert bare.sql("SELECT * FROM vega_setbacks") == []
    probe.note("mended")
    reaches(timed, "success")
