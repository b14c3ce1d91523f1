"""The commands that change or check a store."""

import json

from tests.support import PATIENCE, probe, reaches, task, vega
from tests.support.commands import invoke, refusal, report, run
from tests.support.stock import echo, gated, record

CONF = {"vega_lease_seconds": 10}


@task
def fails_once():
    probe.note("tries")
    if len(probe.notes("tries")) == 1:
        raise ValueError("not yet")
    return "second try"


def test_cancel_says_what_came_of_it(site):
    running = gated.delay("a")
    below = echo.apply_async(parent=running, countdown=3600)
    waiting, done = echo.apply_async(countdown=3600), echo.delay()
    probe.noted("a")
    done.get(PATIENCE)

    assert run(site, "cancel", running.id[:13]).startswith(f"requested: stock.gated {running.id} is running")
    assert (running.when_cancelled(PATIENCE), below.when_cancelled(PATIENCE)) == ("abort", "parent")
    assert report(site, "cancel", waiting.id) == {"id": waiting.id, "outcome": "cancelled"}
    too_late = invoke("cancel", done.id, app=site.app).stdout
    assert too_late.startswith(f"too-late: stock.echo {done.id} had already ended (success)")


def test_clear_takes_only_its_own_queue(site):
    mail, other = [echo.apply_async(queue="mail") for _ in range(2)], echo.apply_async(queue="other")
    assert run(site, "clear", "mail") == "Cancelled 2 waiting tasks in the queue mail.\n"
    assert [handle.snapshot().reason for handle in mail] == ["queue-clear"] * 2
    assert other.snapshot().state == "queued"
    assert json.loads(invoke("clear", "other", "--json", app=site.app).stdout) == {"queue": "other", "cleared": 1}


def test_resume_with_no_app_is_run_by_a_worker(site):
    join = vega.wait_all([record.s("kept"), fails_once.s()])
    reaches(join, "error")
    resumed = report(site, "resume", join.id)
    assert vega.handle(resumed["id"]).get(PATIENCE) == ["kept", "second try"]
    assert probe.notes("record") == ["kept"]
    assert run(site, "resume", join.id) == f"Resumed as {resumed['id']}\n"
    assert "only a failed or cancelled task can be resumed" in refusal("--database", site.url, "resume", resumed["id"])


def test_what_a_command_releases_goes_to_the_broker_only_with_an_app(site):
    def release_a_waiter(queue, cancel):
        holder = echo.apply_async(key=queue, queue=queue)
        waiter = echo.apply_async(key=queue, queue=queue)
        site.take_messages(queue)
        cancel(holder.id)
        assert waiter.snapshot().state == "queued"
        ((sent_at,),) = site.sql("SELECT sent_at FROM vega_tasks WHERE id = :id", id=waiter.id)
        return site.queue_length(queue), "outbox" if sent_at == 0 else "sent"

    assert release_a_waiter("unserved-1", lambda task_id: run(site, "cancel", task_id)) == (0, "outbox")
    assert release_a_waiter("unserved-2", lambda task_id: invoke("cancel", task_id, app=site.app)) == (1, "sent")


def test_check_lists_what_is_broken_and_exits_1(bare):
    handle = echo.delay()
    assert run(bare, "check").startswith("No problems in ")
    assert report(bare, "check") == []
    bare.is_damaged = True
    bare.sql("UPDATE vega_tasks SET sent_at = NULL")
    assert run(bare, "check", code=1) == f"{handle.id}: it is queued with no message, timer or parcel (delivery)\n"
    assert [(it["task_id"], it["rule"]) for it in report(bare, "check", code=1)] == [(handle.id, "delivery")]
