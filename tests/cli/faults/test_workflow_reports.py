"""Undos, wakes, decisions and odd text in commands and pages. These are too slow for `make test`."""

import json

from tests.cli import flows
from tests.cli.flows import held, lines, page, waiting, why
from tests.support import PATIENCE, probe, reaches, until, vega
from tests.support.commands import TERMINAL, invoke, report, run
from tests.web.test_metrics import scraper
from tests.workflows.bodies import at_rest, break_, mend
from vega_celery import PromiseRejected

MODULES = flows.MODULES


def test_a_wake_is_no_new_attempt_and_a_reused_step_says_so(site):
    handle = flows.retries.delay()
    handle.get(PATIENCE)
    (task,) = report(site, "timeline", handle.id)["tasks"]
    runs = [(span["attempt"], span["is_woken"]) for span in task["spans"] if span["state"] == "running"]
    assert runs == [(1, False), (2, False), (2, True)]
    bar = run(site, "timeline", handle.id).splitlines()[1].rsplit(maxsplit=1)[0]
    assert bar.count("2") == 1
    assert lines(site, "tree", handle.id)[1:] == [
        '├─ ✓ step first success #1 reused, "first 1"',
        "├─ ✓ sleep success T #2",
        '└─ ✓ step second success T #3 "second 1"',
    ]


def test_why_names_a_failed_undo_until_a_resumed_run_of_it_has_succeeded(site):
    break_("ship")
    break_("undo charge 1")
    vega.promise("paid-2").resolve()
    handle = flows.order.delay("paid-2")
    at_rest(site, handle)
    failed = "flows.order (ID) failed in its step ship (#8) with ValueError: ship is broken."
    named = f"{failed} The undo of the step charge (#3) is bodies.undo (ID)"
    broken = "which failed with ValueError: undo charge 1 is broken; resume it with `vega resume ID`."
    assert why(site, handle.id) == f"{named}, {broken}"

    again = vega.handle(handle.steps()[0].undo_id).resume()
    reaches(again, "error")
    assert why(site, handle.id) == f"{named}, resumed as bodies.undo (ID), {broken}"
    assert f"`vega resume {again.id[:8]}`" in run(site, "why", handle.id)
    refusal = page(site, f"/resume/{handle.id}")
    assert "so resume that first" in refusal.text and f"/resume/{again.id}" in refusal.links
    mend("undo charge 1")
    again.resume().get(PATIENCE)
    assert why(site, handle.id) == failed


def test_why_names_a_step_that_gets_no_undo(site):
    lost, cut = flows.loses_its_value.delay(), flows.is_cut_short.delay()
    probe.noted("charging")
    assert lines(site, "tree", cut.id)[1] == "└─ ● step charge running T #1"
    cut.cancel()
    at_rest(site, cut)
    at_rest(site, lost)
    none = "No undo runs for the step charge (#1), which"
    assert why(site, cut.id).endswith(f"{none} was cut short: check what it did.")
    assert why(site, lost.id).endswith(f"{none} gave a value that could not be stored: check what it did.")
    assert lines(site, "tree", cut.id)[1] == "└─ ⊘ step charge cancelled #1 cut short"


def test_why_says_what_the_undos_wait_for(site):
    handle = waiting(flows.leaves_a_child.delay(), "never")
    probe.noted("deaf")
    handle.cancel()
    said = why(site, handle.id)
    assert "Its undos wait for the end of stock.gated (ID), which has been running" in said
    assert "compensation" not in said
    probe.release("deaf")
    until(lambda: handle.steps()[0].undo_id)
    assert 'Its undos wait for the end of bodies.undo (ID), which waits in the queue "nobody"' in why(site, handle.id)


def test_a_long_wait_is_not_stuck_and_trips_no_alert(site):
    asleep, woken = waiting(flows.sleeps.delay(), "sleep"), waiting(flows.waits.delay("paid-5"), "paid-5")
    assert why(site, asleep.id) == "flows.sleeps (ID) sleeps for another T, until D UTC."
    site.sql("UPDATE vega_tasks SET created_at = created_at - 86400")
    site.sql("UPDATE vega_events SET at = at - 86400")
    ((route,),) = site.sql("SELECT options FROM vega_tasks WHERE id = :id", id=woken.id)
    unserved = route.replace(b'"celery"', b'"slow"')
    site.sql("UPDATE vega_tasks SET queue = 'slow', options = :route WHERE id = :id", route=unserved, id=woken.id)
    scrape = scraper(site)

    def oldest():
        return max(value for key, value in scrape().items() if key[0] == "vega_oldest_waiting_seconds")

    assert oldest() == 0 and 'class="error">no live worker' not in page(site, "/").html
    vega.promise("paid-5").resolve()
    assert oldest() < 600 and scrape()["vega_tasks", "slow", "queued"] == 1
    assert why(site, woken.id).startswith('flows.waits (ID) waits (to go on) in the queue "slow"')


def test_a_rejection_and_a_timeout_are_followed_to_their_promises(site):
    rejected, late = flows.waits.delay("paid-6"), flows.waits.delay("paid-7", 0)
    answer = json.loads(invoke("reject", "paid-6", "card declined", "--json", app=site.app).stdout)
    assert answer == {"id": vega.promise("paid-6").id, "name": "paid-6", "decided": True, "state": "error"}
    assert repr(rejected.get(PATIENCE, propagate=False)) == repr(PromiseRejected("card declined"))
    assert report(site, "resolve", "paid-6") == {**answer, "decided": False}
    assert why(site, rejected.id) == (
        'flows.waits (ID) failed because it waited for promise "paid-6" (ID), '
        "which was rejected T ago with PromiseRejected: card declined."
    )
    reaches(late, "error")
    assert why(site, late.id) == 'flows.waits (ID) failed when its wait for promise "paid-7" (ID) timed out.'


def test_a_decision_from_a_transaction_says_whether_it_counted(site):
    promise, engine = vega.promise("paid-8"), site.engine()
    for value in (1, 2):
        with engine.begin() as connection, vega.transaction(connection):
            promise.resolve(value)
    engine.dispose()
    until(lambda: [it.snapshot.state for it in promise.tree().children] == ["success"] * 2)
    first, second = (why(site, it.snapshot.id) for it in promise.tree().children)
    assert first == 'vega.decision "paid-8" (ID) decided promise "paid-8" (ID), which was resolved T ago.'
    assert "came too late to decide" in second


def test_users_text_stays_text(site):
    odd = '"><blink onclick=x>[bold]{{7*7}}\x1b[2J\u202e'
    stuck, parked = held(odd), waiting(flows.deployed.delay(f"2{odd}"), "promise")
    promise_id = parked.snapshot().waits_for.task_id
    commands = [(it, handle.id) for it in ("tree", "show", "why", "timeline") for handle in (stuck, parked)]
    for command in (*commands, ("errors",), ("why", promise_id), ("reject", odd, odd)):
        output = run(site, *command, **TERMINAL | {"COLUMNS": "400"})
        assert "[bold]{{7*7}}" in output and "\x1b[2J" not in output and "\u202e" not in output
    addresses = [f"/tasks/{it}" for it in (stuck.id, parked.id, promise_id)]
    for found in (page(site, it) for it in ("/", *addresses, f"/resolve/{promise_id}")):
        assert '"><blink onclick=x>[bold]{{7*7}}' in found.text
        assert not {"blink", "onclick"} & found.tags and not {"\x1b", "\u202e"} & set(found.html)
