"""What commands and pages show of workflows and promises, on what a real worker did."""

import json
import shlex

from tests.cli import flows
from tests.cli.flows import held, lines, ordered, page, steady, waiting, why
from tests.support import PATIENCE, reaches, vega
from tests.support.commands import invoke, report, run
from tests.support.stock import echo, fail
from tests.web.conftest import Page, client_of, form_of
from tests.web.test_metrics import scraper
from tests.workflows.bodies import at_rest, effects

MODULES = flows.MODULES
OTHER_ERROR = b'{"module":"builtins","type":"KeyError","message":"x"}'


def test_steps_come_in_order_among_the_children_and_each_undo_says_what_it_undoes(site):
    handle = ordered("paid-1")
    # A step's start is reckoned back from its record, and so can be later than that of a task which it started.
    site.sql("UPDATE vega_steps SET at = at + took WHERE task_id = :id AND name = 'notify'", id=handle.id)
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
    assert "bodies.undo (2) will start" in page(site, f"/cancel/{handle.id}").text

    assert run(site, "cancel", handle.id).endswith("bodies.undo (2) will start, to compensate or undo.\n")
    at_rest(site, handle)
    assert lines(site, "tree", handle.id)[-3:] == [
        "├─ ⊘ wait for promise 'paid-1' cancelled T #7",
        "├─ ✓ bodies.undo success T ID undoes the step charge (#3)",
        "└─ ✓ bodies.undo success T ID undoes bodies.work (ID)",
    ]
    assert "undoes the step charge (#3)" in lines(site, "show", handle.steps()[0].undo_id)
    assert f"undoes bodies.work ({handle.tree().children[0].snapshot.id[:8]})" in page(site, f"/tasks/{handle.id}").text


def test_a_held_run_is_marked_explained_counted_and_replayed(site):
    scrape, client = scraper(site), client_of(site)
    first, second = held("paid-3"), held("paid-4")
    assert "call 1 was the step old paid-3, and is now the step new paid-3, at " in (said := why(site, first.id))
    assert said.startswith("flows.deployed (ID) is held by ReplayMismatch: ") and "flows.py:" in said
    assert said.endswith("`vega resume ID` replays this same run, and `vega cancel ID` ends it and runs its undos.")
    assert run(site, "ls", "--name", "deployed", COLUMNS="60").count("parked:deps (held)") == 2
    assert [it["id"] for it in report(site, "ls", "--held")] == [second.id, first.id]
    listed = page(site, "/?held=1")
    assert listed.rows == [second.id, first.id] and "2 tasks are held" in listed.text
    assert listed.text.count("parked:deps held") == 2
    assert scrape()["vega_held_workflows", "flows.deployed"] == 2
    (group,) = [it for it in report(site, "errors") if it["is_held"]]
    assert (group["type"], group["count"], group["example_id"]) == ("ReplayMismatch", 2, second.id)
    assert group["first_seen"] < group["last_seen"]

    assert run(site, "resume", first.id) == f"Replaying {first.id}, which was held.\n"
    address = f"/resume/{second.id}"
    assert address in page(site, f"/tasks/{second.id}").links and "Replay this run" in page(site, address).text
    assert "This same run goes on" in Page(client.post(address, data=form_of(client, address))).text
    assert [first.get(PATIENCE), second.get(PATIENCE), effects()] == ["paid", "paid", ["old paid-3", "old paid-4"]]
    assert scrape()["vega_held_workflows", "flows.deployed"] == 0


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


def test_a_promise_is_also_decided_by_the_id_that_commands_print(site):
    promise = vega.promise("by id")
    assert run(site, "resolve", promise.id[:8], "5").startswith("resolved: the promise by id.")
    assert promise.get(PATIENCE) == 5


def test_why_names_the_run_that_resumes_a_workflow(site):
    handle = waiting(flows.waits.delay("resumed"), "resumed")
    handle.cancel()
    later = waiting(handle.resume(), "resumed")
    assert f"It was resumed as flows.waits ({later.id[:8]}), which waits" in " ".join(
        run(site, "why", handle.id).split()
    )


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
    site.sql("UPDATE vega_tasks SET error = :error, error_group = NULL WHERE id = 'other type'", error=OTHER_ERROR)
    groups = {it["type"]: it for it in report(site, "errors") if it["name"] == "stock.fail"}
    assert {name: (it["count"], it["example_id"], it["message"]) for name, it in groups.items()} == {
        "ValueError": (2, handles[1].id, 'two","message":'),
        "KeyError": (1, "other type", "x"),
    }
    ends = sorted(handle.snapshot().finished_at.isoformat() for handle in handles[:2])
    assert [groups["ValueError"][it] for it in ("first_seen", "last_seen")] == ends
    assert f"{groups['KeyError']['id']} 1 1 stock.fail KeyError" in " ".join(run(site, "errors").split())
