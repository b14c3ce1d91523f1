"""What a confirmation says, and what the action then does. The test itself plays the worker."""

import pytest

from tests.support import by_hand, task, vega
from tests.support.commands import refusal, run
from tests.support.current import workflow
from tests.support.joined import child
from tests.support.stock import echo
from tests.web.conftest import Page, client_of, form_of
from vega_celery import current_context
from vega_celery.settle import previews


def nothing(*_):
    pass


charge, refund, ship, release = (task(name=name)(nothing) for name in ("charge", "refund", "ship", "release"))


@workflow
def order():
    pass


def pay():
    return 5


@pytest.fixture
def ask(bare):
    """The confirmation's page. Asking changes nothing."""
    by_hand.report_for_duty()
    client = client_of(bare)

    def stored():
        return [bare.sql(f"SELECT * FROM vega_{it} ORDER BY 1, 2") for it in ("tasks", "events", "waits", "steps")]

    def ask(action, handle):
        before, waiting = stored(), bare.queue_length()
        page = Page(client.get(f"/{action}/{handle.id}"))
        assert (stored(), bare.queue_length()) == (before, waiting)
        return page

    ask.client = client
    ask.do = lambda action, handle: client.post(
        f"/{action}/{handle.id}", data=form_of(client, f"/{action}/{handle.id}")
    )
    return ask


def cancelled():
    return vega.count(state=["cancelled", "cancelling"])


def test_a_cancel_counts_all_that_follows_from_it(ask):
    join = vega.wait_all([charge.s(), ship.s(), ship.s()], cancel_rest=True)
    text = ask("cancel", child(join, 0)).text
    assert "Cancel 3 tasks" in text and "ship (2) and charge will be cancelled. vega.wait_all will fail." in text
    ask.do("cancel", child(join, 0))
    assert (cancelled(), join.snapshot().state) == (3, "error")

    join = last = vega.wait_all([charge.s(), ship.s()], compensate=refund.s())
    claim = by_hand.claim(child(join, 0))
    for _ in range(6):
        last = echo.apply_async(after=last)
    text = ask("cancel", join).text
    assert "Cancel 9 tasks" in text and "1 running" in text and "refund will start" in text
    ask.do("cancel", join)
    by_hand.halt(claim)
    assert (cancelled(), vega.count(name="refund", state="queued")) == (3 + 9, 1)
    assert "refund" not in ask("cancel", vega.wait_all([charge.s()], compensate=refund.s())).text


def test_a_workflows_undos_are_named_and_what_they_undid_runs_again(bare, ask):
    def body():
        context = current_context()
        context.step(str, 1)
        context.step(pay, undo=refund.s())
        ship.apply_async(undo=release.s()).get()
        context.sleep(60)

    def stretch():
        claim = by_hand.claim_again(handle)
        by_hand.end(claim, by_hand.stretch(claim, body))

    handle = order.delay()
    stretch()
    by_hand.succeed(by_hand.claim(child(handle, 0)))
    stretch()
    assert "release and refund will start" in ask("cancel", handle).text
    assert "release and refund will start" in run(bare, "cancel", handle.id)
    by_hand.fail(by_hand.claim(undo := child(handle, 1)))
    by_hand.succeed(by_hand.claim(child(handle, 2)))
    assert f"/resume/{undo.id}" in ask("resume", handle).links
    by_hand.succeed(by_hand.claim(undo.resume()))
    text = ask("resume", handle).text
    assert "test_confirmations.order, pay and ship will run again. str succeeded, and will be reused." in text


@pytest.mark.parametrize("compensation", [None, "refund"])
def test_a_resume_names_what_runs_again(bare, ask, compensation):
    def body(handle):
        with by_hand.body_of(claim := by_hand.claim(handle)):
            join = vega.wait_all([charge.s(), ship.s()], compensate=compensation and refund.s())
        by_hand.follow(claim, join)
        return join

    join = body(handle := echo.delay())
    by_hand.succeed(by_hand.claim(child(join, 0)))
    by_hand.fail(by_hand.claim(child(join, 1)))
    if compensation:
        by_hand.succeed(by_hand.claim(child(join, 2)))
        said = "stock.echo, charge and ship will run again."
    else:
        said = "stock.echo and ship will run again.\ncharge succeeded, and will be reused."
    assert run(bare, "resume", handle.id, "--dry-run") == said + "\n"
    assert said.replace("\n", " ") in ask("resume", handle).text
    assert f"/tasks/{handle.id}" in ask("resume", child(join, 1)).links
    assert child(body(handle.resume()), 0).snapshot().state == ("queued" if compensation else "success")


def test_a_resume_that_cannot_work_leads_to_the_one_that_can(bare, ask):
    join = vega.wait_all([charge.s() | ship.s() | echo.si()])
    first = charge.delay()
    dependent = ship.apply_async(after=first)
    further = ship.apply_async(after=dependent)
    borrower = vega.wait_all([first])
    by_hand.fail(by_hand.claim(child(join, 0)))
    by_hand.fail(by_hand.claim(first))
    for handle, instead in [(child(join, 1), join), (child(join, 2), join), (dependent, first), (borrower, first)]:
        page = ask("resume", handle)
        assert f"/resume/{instead.id}" in page.links and "csrf" not in page.html
        assert refusal("--database", bare.url, "resume", handle.id).endswith(f"`vega resume {instead.id}`")
    refused = ask.client.post(f"/resume/{further.id}", data=form_of(ask.client, f"/resume/{first.id}"))
    assert f"/resume/{dependent.id}" in Page(refused, 409).links and not further.snapshot().is_resumed
    first.resume()
    assert "ship will run again" in ask("resume", dependent).text


def test_a_cancels_notice_goes_by_the_task_as_it_is_now(ask):
    waiting, heeding, deaf, done = (echo.delay() for _ in range(4))
    claims = [by_hand.claim(it) for it in (heeding, deaf, done)]
    by_hand.succeed(claims[2])
    assert ["Cancelled, with" in Page(ask.do("cancel", waiting)).text for _ in range(2)] == [True, True]
    assert "had already ended" in Page(ask.do("cancel", done)).text
    pages = [ask.do("cancel", it) for it in (heeding, deaf)]
    assert all("Cancel requested" in it.text for it in pages)
    by_hand.halt(claims[0]), by_hand.succeed(claims[1])
    heeded, ignored = (Page(ask.client.get(it.url)).text for it in pages)
    assert "Cancelled, with" in heeded and "ran on to its own end" in ignored and "requested" not in heeded + ignored


def test_a_dry_run_of_wide_work_stops_early_and_says_so(ask, monkeypatch):
    monkeypatch.setattr(previews, "_MOST_BUDGETS", 1)
    monkeypatch.setattr(previews, "_MOST_TASKS", 300)
    join = vega.map(echo, range(2600))
    text = ask("cancel", join).text
    assert "Cancel at least " in text and "The tree has 1 parked:deps, 2,600 queued" in text
    join.cancel()
    text = ask("resume", join).text
    assert "Resume at least 299 tasks" in text and "The tree has 2,601 cancelled" in text
