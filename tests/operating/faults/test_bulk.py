"""Resuming and cancelling by filters. The test itself plays the worker."""

import json
from contextlib import suppress

import pytest
from click.testing import CliRunner

from tests.operating.test_finding import charge, orders, raised
from tests.support import by_hand, vega
from tests.support.commands import TERMINAL, invoke, report, run
from tests.support.current import workflow
from tests.support.joined import child
from tests.support.stock import echo
from tests.web.conftest import Page, client_of, form_of
from vega_celery.calls import bulk
from vega_celery.cli import main
from vega_celery.web.pages import bulk as bulk_pages

MODULES = ["tests.operating.test_finding"]


@workflow
def flow():
    pass


@pytest.fixture(autouse=True)
def small_batches(bare, monkeypatch):
    by_hand.report_for_duty()
    monkeypatch.setattr(bulk, "_PAGE", 5)
    monkeypatch.setattr(bulk, "FEW", 2)


def failed(handle):
    by_hand.fail(by_hand.claim(handle), TimeoutError())
    return handle


def new_runs():
    return sorted(it.resumed_from for it in vega.find(roots=True, limit=None) if it.resumed_from)


def test_each_match_is_resumed_once_from_its_top_and_the_rest_is_counted(bare):
    tops = list(orders(TimeoutError(), TimeoutError()))
    (other,) = orders(KeyError())
    tolerant = vega.wait_all([charge.s(), echo.s()], tolerate=1)
    by_hand.succeed(by_hand.claim(child(tolerant, 1)))
    alone = failed(child(tolerant, 0))
    claim = by_hand.claim(live := flow.delay())
    by_hand.end(claim, by_hand.stretch(claim, lambda: (charge.delay(), vega.promise("later").get())))
    failed(child(live, 0))
    given_up = echo.delay()
    failed(charge.apply_async(parent=given_up))
    given_up.cancel()
    vega.promise("paid").reject(TimeoutError())

    planned = vega.resume(error="timeout", dry_run=True)
    assert new_runs() == []
    assert planned == vega.resume(error="timeout")
    assert (planned.matches, planned.done, planned.alone) == (12, 3, 1)
    assert planned.skipped == {"live-workflow": 1, "cancelled": 1, "refused": 1} and "promise" in planned.refusals[0]
    assert new_runs() == sorted(it.id for it in (*tops, alone)) and not other.snapshot().is_resumed
    again = vega.resume(error="timeout")
    assert (again.matches, again.done, again.skipped) == (3, 0, planned.skipped)

    other.resume()
    race = vega.wait_one([echo.s(), echo.s()], cancel_rest=True)
    by_hand.succeed(by_hand.claim(child(race, 0)))
    taken = vega.resume(state="cancelled")
    assert (taken.done, taken.skipped) == (1, {"not-needed": 1}) and given_up.snapshot().is_resumed
    with pytest.raises(TypeError, match="at least one filter"):
        vega.resume()


def test_a_failure_that_its_run_has_made_up_for_is_left_alone():
    race = vega.wait_one([charge.s(), echo.s()])
    failed(child(race, 0))

    def body():
        charge.delay("a receipt, which nothing waits for")
        with suppress(TimeoutError):
            charge.delay("the first provider").get()

    handle = flow.delay()
    for _ in range(2):
        claim = by_hand.claim_again(handle)
        by_hand.end(claim, by_hand.stretch(claim, body))
        if not handle.ready():
            receipt, _ = (failed(child(handle, number)) for number in range(2))
    tally = vega.resume(error="timeout")
    assert (tally.skipped, new_runs()) == ({"not-needed": 2}, [receipt.id])


def test_a_dependent_follows_its_dependency_and_a_compensation_is_its_own_top():
    first = charge.delay()
    dependent = echo.apply_async(after=first)
    failed(first)
    planned = vega.resume(state=["error", "cancelled"], dry_run=True)
    assert planned == vega.resume(state=["error", "cancelled"]) and planned.done == 2
    assert dependent.resume().snapshot().state == "parked:deps"
    join = vega.wait_all([echo.s()], compensate=charge.s())
    by_hand.fail(by_hand.claim(child(join, 0)))
    compensation = failed(child(join, 1))
    assert vega.resume(name="charge").done == 1
    assert compensation.snapshot().is_resumed and not join.snapshot().is_resumed


def test_what_an_error_has_cancelled_stays_in_its_group_until_it_is_resumed(bare):
    first, given_up = charge.delay(), charge.delay()
    ship = echo.apply_async(after=first)
    mail = echo.apply_async(after=ship)
    failed(first)
    late = vega.wait_all([echo.s()], after=mail)
    order = echo.delay()
    echo.apply_async(after=first, parent=order)
    echo.apply_async(after=given_up)
    for handle in (order, given_up):
        handle.cancel()
    (group,) = vega.errors()
    assert (group.count, group.tasks, vega.count(error="timeout", state="cancelled")) == (1, 5, 4)
    tally = vega.resume(group=group.id)
    assert (tally.done, tally.skipped, vega.errors()[0].unresolved) == (1, {"cancelled": 4}, 1)
    said = run(bare, "resume", "--group", group.id, "-s", "cancelled", "--dry-run")
    assert "This would resume 3 runs.\nstock.echo (3) will run again.\nSkipped 1: cancelled" in said
    assert vega.resume(group=group.id, state="cancelled").done == 3
    assert new_runs() == sorted(it.id for it in (first, ship, mail, late))


def test_a_run_waits_for_its_failed_compensation_unless_it_is_resumed_by_its_id(bare):
    joins = [vega.wait_all([charge.s()], compensate=echo.s()) for _ in range(2)]
    for join in joins:
        failed(child(join, 0))
    compensations = [child(join, 1) for join in joins]
    for compensation in compensations:
        by_hand.fail(by_hand.claim(compensation), KeyError())
    tally = vega.resume(error="timeout", dry_run=True)
    assert tally == vega.resume(error="timeout") and tally.skipped == {"refused": 2}
    assert compensations[0].id in tally.refusals[0] and "so resume that first" in tally.refusals[0]
    claim = by_hand.claim(compensations[0].resume())
    assert "is running, so wait for it" in vega.resume(error="timeout").refusals[0]
    by_hand.succeed(claim)
    assert vega.resume(error="timeout").done == 1 and joins[0].snapshot().is_resumed
    assert "Beware: task" in run(bare, "resume", joins[1].id, "--dry-run")
    assert "Resumed as" in run(bare, "resume", joins[1].id)


def test_a_dry_run_says_that_a_link_follows(bare):
    assert "links" not in run(bare, "resume", failed(charge.delay()).id, "--dry-run")
    assert "links" in run(bare, "resume", failed(charge.apply_async(link=echo.s())).id, "--dry-run")


def test_an_error_is_found_by_the_name_in_its_traceback_and_not_by_blank_text():
    by_hand.fail(by_hand.claim(charge.delay()), json.JSONDecodeError("no value", "", 0))
    by_hand.fail(by_hand.claim(charge.delay()), ValueError("not a JSONDecodeError: no value"))
    for text in ("json.decoder.JSONDecodeError", "json.decoder.JSONDecodeError: no val"):
        assert vega.count(error=text) == 1
    for name in ("error", "search"):
        with pytest.raises(ValueError, match="blank"):
            vega.resume(**{name: " "})


def test_an_interrupted_resume_is_repeated_and_takes_no_run_that_it_started_itself():
    handles = [failed(charge.delay()) for _ in range(7)]

    def interrupt(looked_at, tally):
        raise KeyboardInterrupt

    def fail_again(looked_at, tally):
        for waiting in vega.find(state="queued"):
            failed(vega.handle(waiting.id))

    with pytest.raises(KeyboardInterrupt):
        vega.resume(state="error", on_progress=interrupt)
    assert len(new_runs()) == 2
    assert vega.resume(state="error", on_progress=fail_again).done == 5
    assert new_runs() == sorted(it.id for it in handles)


def test_a_cancel_takes_every_match_and_its_repeat_spares_the_compensations(bare):
    joins = [vega.wait_all([charge.s()], compensate=charge.s(), label="order") for _ in range(3)]
    claims = [by_hand.claim(child(join, 0)) for join in joins]
    kept, done = echo.delay(), charge.delay()
    by_hand.succeed(by_hand.claim(done))
    assert run(bare, "cancel", "--label", "order", "--dry-run").splitlines()[:2] == [
        "3 tasks match. This would cancel 3 tasks.",
        "vega.wait_all (3) and billing.charge (3) will be cancelled.",
    ]
    assert vega.count(state=["cancelled", "cancelling"]) == 0
    assert report(bare, "cancel", "--name", "charge", "--yes")["done"] == 3
    for claim in claims:
        by_hand.halt(claim)
    again = vega.cancel(name="charge")
    assert (again.done, again.skipped) == (0, {"clean-up": 3})
    assert vega.count(name="charge", state="queued") == 3 and kept.snapshot().state == "queued"


def test_the_command_says_how_many_and_needs_a_yes(bare):
    list(orders(TimeoutError(), TimeoutError()))
    resume = ("--database", bare.url, "resume", "--error", "timeout")
    said = "8 tasks match. This would resume 2 runs.\nstock.echo (6) and billing.charge (2) will run again.\n"
    assert invoke(*resume, "--dry-run").stdout == said
    for answer in ("", "n\n"):
        refused = CliRunner().invoke(main, resume, input=answer)
        assert refused.exit_code == 1 and refused.stdout.startswith(said) and "--yes" in refused.stderr
    for wrong in (["resume"], ["cancel", "some-id", "--roots"], ["resume", "--held", "--reuse", "charge"]):
        invoke("--database", bare.url, *wrong, code=2)
    assert new_runs() == []
    accepted = CliRunner().invoke(main, [*resume, "--json"], input="y\n")
    assert json.loads(accepted.stdout[accepted.stdout.index("{") :])["done"] == len(new_runs()) == 2
    list(orders(TimeoutError()))
    drawn = invoke(*resume, "--yes", **TERMINAL).stdout
    assert "━" in drawn and drawn.endswith("Resumed 1 run.\n")


def test_the_dashboard_resumes_a_group_in_slices_and_nothing_that_failed_since(bare, monkeypatch):
    monkeypatch.setattr(bulk_pages, "_ACTING_SECONDS", 0)
    monkeypatch.setattr(bulk_pages, "_COUNTING_SECONDS", 600)
    tops = list(orders(*(raised(TimeoutError()) for _ in range(3))))
    list(orders(raised(KeyError())))
    late, client = by_hand.claim(charge.delay()), client_of(bare)
    address = [link for link in Page(client.get("/errors")).links if "resume-all" in link][-1]
    page = Page(client.get(address))
    assert "Resume 3 runs?" in page.text
    by_hand.fail(late, raised(TimeoutError()))
    form, slices = form_of(client, address), 0
    while "Resumed 3 runs" not in page.text:
        page = Page(client.post(next(link for link in page.links if "as_of" in link), data=form))
        slices += 1
    assert slices > 2 and new_runs() == sorted(it.id for it in tops) and "1 task now matches" in page.text
    assert "at least one filter" in Page(client.get("/cancel-all"), 400).text
    address = next(link for link in Page(client.get("/?name=charge")).links if "cancel-all" in link)
    assert "nothing left to cancel" in Page(client.get(address)).text
