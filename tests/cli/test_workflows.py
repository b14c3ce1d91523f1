"""What commands and pages show of workflows and promises, on what a real worker did."""

import json
import shlex

from tests.cli import flows
from tests.cli.flows import held, lines, ordered, steady, waiting, why
from tests.support import PATIENCE, probe, reaches, until, vega
from tests.support.commands import TERMINAL, invoke, report, run
from tests.support.stock import echo, fail
from tests.web.conftest import Page, client_of, form_of
from tests.web.test_metrics import scraper
from tests.workflows.bodies import at_rest, break_, effects, mend
from vega_celery import PromiseRejected

MODULES = flows.MODULES
OTHER_ERROR = b'{"module":"builtins","type":"KeyError","message":"x"}'


def page(site, address):
    return Page(client_of(site).get(address))


def test_steps_come_in_order_among_the_children_and_each_undo_says_what_it_undoes(site):
    handle = ordered("paid-1")
    drawn = [
        "◐ flows.order parked:deps T ID waits for promise 'paid-1', times out in T",
        '├─ ✓ bodies.work success T ID "reserve 1"',
        '├─ ✓ step charge success T #3 "charge 1"',
        "├─ ✓ step notify success T #4",
        '├─ ✓ stock.echo success T ID "mail"',
        "├─ ✗ wait for promise 'early paid-1' error T #5 timed out",
        "├─ ✗ step divmod error T #6 ZeroDivisionError: integer division or modulo by zero",
        "└─ ◐ wait for promise 'paid-1' parked:deps T #7 times out in T",
    ]
    assert lines(site, "tree", handle.id) == drawn
    shown = lines(site, "show", handle.id)
    assert shown[-len(drawn) :] == drawn and {"waits for promise 'paid-1' (ID)", "until D (in T)"} <= set(shown)
    assert [line.split()[2:4] for line in lines(site, "timeline", handle.id)[3:5]] == [
        ["step", "charge"],
        ["step", "notify"],
    ]
    assert lines(site, "tree", handle.id, "--depth", "0")[1] == (
        "├─ … 5 steps and waits: 2 error, 1 parked:deps, 2 success"
    )
    steps = report(site, "tree", handle.id)["steps"]
    assert [it["number"] for it in steps if it["timed_out"]] == [5]
    assert [it["name"] for it in report(site, "show", handle.id)["steps"]] == ["charge", "notify", "divmod"]
    text = steady(page(site, f"/tasks/{handle.id}").text)
    assert '#4 step notify ✓ success T running: T stock.echo ✓ success "mail"' in text
    assert "Waits for vega.promise paid-1 ◐ parked:deps Until D UTC (in T)" in text
    assert "The undos of 1 workflow will run" in page(site, f"/cancel/{handle.id}").text

    assert run(site, "cancel", handle.id).endswith("The undos of 1 workflow will run.\n")
    at_rest(site, handle)
    assert lines(site, "tree", handle.id)[-3:] == [
        "├─ ⊘ wait for promise 'paid-1' cancelled T #7",
        "├─ ✓ bodies.undo success T ID undoes the step charge (#3)",
        "└─ ✓ bodies.undo success T ID undoes bodies.work (#1)",
    ]
    assert "undoes the step charge (#3)" in lines(site, "show", handle.steps()[0].undo_id)
    assert "undoes bodies.work (#1)" in page(site, f"/tasks/{handle.id}").text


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


def test_a_held_run_is_marked_explained_counted_and_replayed(site):
    scrape, client = scraper(site), client_of(site)
    first, second = held("paid-3"), held("paid-4")
    assert "call 1 was the step old paid-3, and is now the step new paid-3, at " in (said := why(site, first.id))
    assert said.startswith("flows.deployed (ID) is held by ReplayMismatch: ") and "flows.py:" in said
    assert said.endswith("`vega resume ID` replays this same run, and `vega cancel ID` ends it and runs its undos.")
    assert run(site, "ls", "--name", "deployed", COLUMNS="60").count("parked:deps (held)") == 2
    assert [it["id"] for it in report(site, "ls", "--held")] == [second.id, first.id]
    listed = page(site, "/?held=1")
    assert listed.rows == [second.id, first.id] and "2 workflows are held" in listed.text
    assert listed.text.count("parked:deps held") == 2
    assert scrape()["vega_held_workflows", "flows.deployed"] == 2
    (group,) = [it for it in report(site, "errors") if it["is_held"]]
    assert (group["type"], group["count"], group["example_id"]) == ("ReplayMismatch", 2, second.id)
    assert group["first_seen"] < group["last_seen"]

    assert run(site, "resume", first.id) == f"Replaying {first.id}, which was held.\n"
    address = f"/resume/{second.id}"
    assert address in page(site, f"/tasks/{second.id}").links and "Replay this run" in page(site, address).text
    assert "This same run is replayed" in Page(client.post(address, data=form_of(client, address))).text
    assert [first.get(PATIENCE), second.get(PATIENCE), effects()] == ["paid", "paid", ["old paid-3", "old paid-4"]]
    assert scrape()["vega_held_workflows", "flows.deployed"] == 0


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


def test_why_leads_to_a_promise_and_gives_the_command_that_decides_it(site):
    name = "-Ann's order"
    handle = waiting(flows.waits.delay(name, 3600), name)
    said = why(site, handle.id)
    assert said.startswith(
        f'flows.waits (ID) waits at most another T, until D UTC, for promise "{name}" (ID), which has not been decided.'
    )
    for _ in range(4):
        echo.apply_async(after=vega.promise(name))
    asked = steady(run(site, "why", "--", name))
    assert "It is awaited by flows.waits (ID), stock.echo (ID), stock.echo (ID) and 2 others." in asked
    _, *command, _ = shlex.split(said.split("`")[1])
    assert run(site, *command, '{"cents": 5}') == f"resolved: the promise {name}. 5 tasks waited for it.\n"
    assert handle.get(PATIENCE) == {"cents": 5}
    assert run(site, "reject", "--", name, "no").startswith(f"too-late: the promise {name} had already been resolved")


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


def test_bad_json_is_refused_with_its_cause_and_writes_nothing(site):
    causes = {"paid": "double quotes", '{"a": 1,}': "column 9", "[NaN]": "NaN is not", "1e999": "not a finite"}
    for text, cause in (causes | {"[" * 100_000: "nested too deeply"}).items():
        assert cause in invoke("--database", site.url, "resolve", "bad", text, code=2).stderr
    assert "1 to " in invoke("--database", site.url, "resolve", "", code=2).stderr
    assert vega.find(label="bad") == []


def test_a_promise_is_decided_from_its_page_and_only_by_the_dashboards_own_form(site):
    client, handle = client_of(site), waiting(flows.waits.delay("paid-9"), "paid-9")
    promise_id, other = vega.promise("paid-9").id, vega.promise("paid-10")
    resolve, reject = f"/resolve/{promise_id}", f"/reject/{other.id}"
    assert page(site, "/?q=paid-9").rows == [promise_id] and resolve in page(site, "/tasks/paid-9").links
    assert "1 task waits for it" in page(site, resolve).text
    form = form_of(client, resolve)
    for address in (resolve, reject):
        assert client.post(address, data={"text": "1"}).status_code == 403
        assert client.post(address, data=form, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    refused = Page(client.post(resolve, data={**form, "text": "</textarea><blink>"}), 400)
    assert "not JSON" in refused.text and "</textarea><blink>" in refused.text and "blink" not in refused.tags
    assert "is not a promise" in Page(client.post(f"/resolve/{handle.id}", data=form), 409).text
    assert not vega.promise("paid-9").ready() and not other.ready()

    assert (
        "You have decided"
        in Page(client.post(resolve, data={**form, "text": json.dumps("€" * 4000, ensure_ascii=False)})).text
    )
    assert handle.get(PATIENCE) == "€" * 4000
    assert "had been decided already" in Page(client.post(resolve, data=form)).text
    rejected = Page(client.post(reject, data={**form, "text": "not today"}))
    assert "PromiseRejected: not today" in rejected.text and f"/resume/{other.id}" not in rejected.links


def test_errors_groups_by_task_and_type(site):
    handles = [fail.delay("one"), fail.delay('two","message":'), fail.apply_async(["x"], task_id="other type")]
    for handle in handles:
        reaches(handle, "error")
    site.sql("UPDATE vega_tasks SET error = :error WHERE id = 'other type'", error=OTHER_ERROR)
    groups = {it["type"]: it for it in report(site, "errors") if it["name"] == "stock.fail"}
    assert {name: (it["count"], it["example_id"], it["message"]) for name, it in groups.items()} == {
        "ValueError": (2, handles[1].id, 'two","message":'),
        "KeyError": (1, "other type", "x"),
    }
    ends = sorted(handle.snapshot().finished_at.isoformat() for handle in handles[:2])
    assert [groups["ValueError"][it] for it in ("first_seen", "last_seen")] == ends
    assert "1 stock.fail KeyError T ago T ago other type x" in lines(site, "errors")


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
