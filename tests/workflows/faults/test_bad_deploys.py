"""Runs are parked, a release that cannot replay them is deployed, and then it is rolled back."""

import linecache
import re
from types import SimpleNamespace

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import PATIENCE, by_hand, observed, probe, until, vega
from tests.workflows.bodies import at_rest, held, parked
from tests.workflows.faults import releases
from tests.workflows.faults.releases import deploy, effects

MODULES = ["tests.workflows.faults.releases"]
CONF = {"vega_lease_seconds": 1}
START = "the start of releases.work"
# By workflow, what its mismatch says: the recorded call, what came in its place, and whether that has a line.
MISMATCHES = {
    "new_step": (f"call 2 was {START}", "is now the step effect", True),
    "new_start": ("call 1 was the step effect", f"is now {START}", True),
    "other_arguments": ("call 1 was the step effect", "is now the step effect with other arguments", True),
    "caught": (f"call 2 was {START}", "is now ctx.sleep", True),
    "early_return": (f"call 2 was {START}", "has returned", False),
    "early_error": (f"call 2 was {START}", "has raised KeyError('a slip')", True),
    "early_retry": (f"call 2 was {START}", "has raised Retry(", True),
    "return_in_a_scope": (f"call 3 was {START}", "is now the end of vega.scope", True),
    "error_in_a_scope": (f"call 3 was {START}", "is now the end of vega.scope", True),
    "new_signature": ("call 1 was the step effect", "missing 1 required positional argument", False),
    "new_signature_with_autoretry": ("call 1 was the step effect", "missing 1 required positional argument", False),
    "failing_before_start": ("call 1 was the step effect", "has raised KeyError('a missing setting')", True),
    "plain_task": ("call 1 was the step effect", "has returned", False),
}
CHANGES = [*MISMATCHES, "unregistered"]
FATES = ("resumed", "cancelled")


def below(handle):
    return [(node.snapshot.id, node.snapshot.state) for node in handle.tree().walk()][1:]


@pytest.fixture(scope="module", params=BACKENDS)
def deployed(request, tmp_path_factory):
    """Two runs of each workflow, what was seen of them under release 2, and a worker of release 1 again."""
    folder = tmp_path_factory.mktemp("site")
    with open_site(request, folder, request.param) as site:
        site.configure(result_backend=observed.backend_in(folder))
        worker = deploy(site, 1)
        handles = {
            run: getattr(releases, change).apply_async([run], link_error=releases.errback.s(run=run))
            for change in CHANGES
            for run in (f"{change} {fate}" for fate in FATES)
        }
        for handle in handles.values():
            parked(handle)
        trees = {run: below(handle) for run, handle in handles.items()}
        worker.stop()

        worker = deploy(site, 2)
        for run in handles:
            vega.promise(f"paid {run}").resolve()
        until(lambda: all(handle.snapshot().error or handle.ready() for handle in handles.values()))
        # Resuming too early changes nothing either.
        for run in (f"{change} resumed" for change in MISMATCHES):
            if handles[run].snapshot().state == "parked:deps":
                handles[run].resume()
        until(lambda: not vega.find(state=["queued", "running"]))
        worker.stop()
        seen = {
            run: SimpleNamespace(
                snapshot=handle.snapshot(),
                effects=effects(run),
                has_same_tree=below(handle) == trees[run],
                in_backend=site.app.backend.get_task_meta(handle.id)["status"],
            )
            for run, handle in handles.items()
        }
        deploy(site, 1)
        yield SimpleNamespace(site=site, handles=handles, seen=seen)
        assert site.vega.check() == []


@pytest.mark.parametrize("change", CHANGES)
def test_a_run_is_held_and_nothing_is_started_cancelled_undone_or_reported(deployed, change):
    for seen in (deployed.seen[f"{change} {fate}"] for fate in FATES):
        error = "NotRegistered" if change == "unregistered" else "ReplayMismatch"
        assert (seen.snapshot.state, type(seen.snapshot.error).__name__) == ("parked:deps", error)
        assert (seen.effects, seen.has_same_tree, seen.in_backend) == (["charge"], True, "PENDING")


@pytest.mark.parametrize("change", MISMATCHES)
def test_a_mismatch_names_both_calls_and_the_line(deployed, change):
    message = str(deployed.seen[f"{change} resumed"].snapshot.error)
    recorded, made, has_line = MISMATCHES[change]
    assert recorded in message
    assert made in message
    if has_line:
        file, number = re.search(r", at (\S+):(\d+)", message).groups()
        assert linecache.getline(file, int(number)).strip().endswith(f"# the line of {change}")


def test_a_body_that_catches_its_mismatch_can_make_no_call(deployed):
    assert len(probe.notes("refused caught cancelled")) == 3


@pytest.mark.parametrize("change", CHANGES)
def test_after_the_rollback_a_resume_replays_the_same_run(deployed, change):
    run = f"{change} resumed"
    handle = deployed.handles[run]
    held(handle)
    vega.promise(f"packed {run}").resolve()
    assert handle.resume().id == handle.id
    assert handle.get(PATIENCE) == "ship"
    assert probe.noted(f"effects {run}", 3) == ["charge", "ship", "on_success"]
    assert (handle.snapshot().error, handle.snapshot().attempt) == (None, 1)


@pytest.mark.parametrize("change", CHANGES)
def test_a_cancel_ends_a_held_run_and_undoes_it(deployed, change):
    run = f"{change} cancelled"
    handle = deployed.handles[run]
    assert handle.cancel() == "cancelled"
    at_rest(deployed.site, handle)
    assert [effect for effect in effects(run) if effect != "errback"] == ["charge", "undo charge"]
    assert handle.snapshot().error is None


def test_a_run_that_waits_for_its_retry_is_held_too(bare):
    deploy(bare, 1)
    handles = {
        run: getattr(releases, run).delay(run) for run in ("retries_with_a_slip", "retries_with_failing_before_start")
    }
    for run in handles:
        probe.noted(f"effects {run}", 2)

    deploy(bare, 2)
    by_hand.reach_timers(*handles.values())
    for run, handle in handles.items():
        assert "KeyError" in str(held(handle))
        assert effects(run) == ["charge", "on_retry"]

    deploy(bare, 1)
    for run, handle in handles.items():
        assert handle.resume().get(PATIENCE) == "done"
        assert probe.noted(f"effects {run}", 3) == ["charge", "on_retry", "on_success"]
