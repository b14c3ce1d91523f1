"""A resume that reuses a task loses none of its links, and repeats none that succeeded."""

from collections import Counter

import pytest
from celery import chain, chord, group

from tests.adoption.apps import comes_to_rest
from tests.adoption.variants import EVERY_STORE, needs_backend, shared_site
from tests.support import PATIENCE, by_hand, probe, reaches, task, until, vega
from tests.support.current import workflow
from tests.support.stock import echo, gated, record
from vega_celery import NotResumable, current_context
from vega_celery.calls import acting
from vega_celery.runtime.celery_results import reporter
from vega_celery.store import reports

_shared_site = shared_site(params=EVERY_STORE[:2])


@task
def does(name, fails=0):
    probe.note("ran", name)
    if probe.notes("ran").count(name) <= fails:
        raise ValueError(f"{name} broke")
    return name


def start(shape):
    fine, broken, later = does.si("fine"), does.si("broken", 1), does.si("later")
    if shape == "steps with ids":
        steps = zip((does.si("first"), fine, broken, later), "abcd", strict=True)
        chain(step.set(task_id=f"{name} of {current_context().meta}") for step, name in steps).delay()
        return
    link = {
        "list": lambda: [fine, broken.set(link=later)],
        "nested": lambda: fine.set(link=broken.set(link=later)),
        "own id": lambda: [fine, broken.set(task_id=f"link of {current_context().meta}", link=later)],
        "chain": lambda: fine | broken | later,
        "group": lambda: group(fine, broken.set(link=later)),
        "chord": lambda: chord([fine], broken.set(link=later)),
    }[shape]()
    does.apply_async(["first"], link=link)


def fail_at_first():
    probe.note("body")
    probe.hold("body")
    if len(probe.notes("body")) <= (probe.notes("failures") or [1])[0]:
        raise ValueError("the body broke")


@task
def plain(shape):
    if shape:
        start(shape)
    fail_at_first()


@workflow
def recorded(shape):
    start(shape)
    current_context().step(fail_at_first)


@workflow
def in_a_step(shape):
    current_context().step(start, shape)
    current_context().step(fail_at_first)


def failed(site, body, *arguments):
    handle = body.apply_async(arguments, meta=f"{body.name} {arguments}")
    until(lambda: any(it.snapshot.state == "error" for it in handle.tree().walk()))
    until(lambda: not vega.count(name=does, state=["queued", "running"]))
    probe.noted("body")
    probe.release("body")
    reaches(handle, "error")
    comes_to_rest(site)
    return handle


def check(site, body, shape):
    handle = failed(site, body, shape)
    again = acting.preview_resume(vega.runtime, handle.id).again
    handle.resume().get(PATIENCE)
    until(lambda: "later" in probe.notes("ran"), lambda: probe.notes("ran"))
    comes_to_rest(site)
    assert Counter(probe.notes("ran")) == {"first": 1, "fine": 1, "broken": 2, "later": 1}
    assert again[does.name] == 1


@pytest.mark.parametrize("shape", ["list", "nested", "own id", "chain", "steps with ids"])
def test_a_link_that_failed_runs_again_and_goes_on(site, shape):
    check(site, plain, shape)


@needs_backend
@pytest.mark.parametrize("shape", ["group", "chord"])
def test_so_does_one_in_a_group_or_a_chord(site, shape):
    check(site, plain, shape)


@pytest.mark.parametrize("body", [recorded, in_a_step], ids=["start", "step"])
def test_so_does_one_in_a_workflow(site, body):
    check(site, body, "chain")


@task
def branch():
    """Each run of it has another value."""
    probe.note("branch")
    return len(probe.notes("branch"))


@workflow
def changes_its_join(how):
    """Its `then` is reused only as it is admitted, since the join may give it another value."""
    linked = does.si("first").set(link=does.si("fine") | does.si("broken", 1) | does.si("later"))
    if how == "other branch":
        vega.wait_all([echo.s(branch.apply_async(undo=echo.s()).get())], then=linked | echo.s()).get()
        current_context().step(fail_at_first)
    else:
        vega.wait_all([branch.s()], then=linked | plain.si(None), compensate=echo.si()).get()


@pytest.mark.parametrize("how", ["other branch", "same branch"])
def test_so_does_one_of_a_then_that_is_reused_for_another_value(site, how):
    handle = failed(site, changes_its_join, how)
    handle.resume().get(PATIENCE)
    until(lambda: "later" in probe.notes("ran"), lambda: probe.notes("ran"))
    comes_to_rest(site)
    assert Counter(probe.notes("ran")) == {"first": 1, "fine": 1, "broken": 2, "later": 1}


@task
def fails_with_its_link():
    does.apply_async(["first"], link=does.si("broken", 2))
    probe.note("body")
    if (run := len(probe.notes("body"))) <= 2:
        until(lambda: probe.notes("ran").count("broken") == run and not vega.count(name=does, state="running"))
        raise ValueError("the body broke")


def test_a_link_that_fails_again_is_restarted_by_the_next_resume(site):
    handle = fails_with_its_link.delay()
    for _ in range(2):
        reaches(handle, "error")
        comes_to_rest(site)
        handle = handle.resume()
    handle.get(PATIENCE)
    comes_to_rest(site)
    assert Counter(probe.notes("ran")) == {"first": 1, "broken": 3}


def ignores_its_cancel(**options):
    return gated.si("slow", heed=False).set(link=record.s(), **options)


@task
def starts_slow(how):
    if how == "below a success":
        starts_slow.delay("only")
    else:
        ignores_its_cancel(**{"task_id": "slow"} if how == "own id" else {}).delay()
    if how != "only":
        fail_at_first()


@workflow
def starts_slow_in_a_step(how):
    current_context().step(lambda: ignores_its_cancel().delay().id)
    current_context().step(fail_at_first)


@pytest.mark.parametrize("how", ["child", "own id", "below a success", "step", "branch"])
def test_links_that_a_cancel_has_withheld_are_sent_by_the_resume(site, how):
    if how == "branch":
        handle = vega.wait_all([ignores_its_cancel()])
    else:
        handle = (starts_slow_in_a_step if how == "step" else starts_slow).delay(how)
    probe.noted("slow")
    until(lambda: vega.count(state="running") == 1 + (how != "branch"))
    handle.cancel() if how == "branch" else probe.release("body")
    until(lambda: vega.count(name=gated, state="cancelling"))
    probe.release("slow")
    comes_to_rest(site)
    assert probe.notes("record") == []
    handle.resume().get(PATIENCE)
    probe.noted("record")
    comes_to_rest(site)
    assert (probe.notes("slow"), probe.notes("record")) == ([1], ["slow"])


@pytest.mark.parametrize("was_decided", [True, False], ids=["decided", "cancelled"])
def test_but_not_those_of_a_branch_that_loses_its_race(site, was_decided):
    branches = [gated.si(name, heed=False).set(link=record.s()) for name in ("winner", "loser")]
    race = vega.wait_one(branches, cancel_rest=True, then=does.si("then", int(was_decided)))
    until(lambda: probe.notes("winner") and probe.notes("loser"))
    if not was_decided:
        race.cancel()
    probe.release("winner")
    until(lambda: any(it.snapshot.state == "success" for it in race.tree().children))
    probe.release("loser")
    comes_to_rest(site)
    race.resume().get(PATIENCE)
    comes_to_rest(site)
    assert probe.notes("record") == ["winner"]


@task
def ships():
    """Fails once, when the charge beside it has sent its link."""
    probe.noted("record")
    until(lambda: not vega.count(name=record, state="running"))
    return does("ship", 1)


def test_a_branch_that_was_compensated_sends_its_link_again_and_then_keeps_it_no_longer(site):
    join = vega.wait_all([does.si("charge").set(link=record.s()), ships.si()], compensate=does.si("refund"))
    reaches(join, "error")
    comes_to_rest(site)
    preview = acting.preview_resume(vega.runtime, join.id)
    assert (preview.again, preview.reused) == ({does.name: 1, ships.name: 1, record.name: 1}, {})
    resumed = join.resume()
    resumed.get(PATIENCE)
    comes_to_rest(site)
    assert Counter(probe.notes("ran")) == {"charge": 2, "ship": 2, "refund": 1}
    assert probe.notes("record") == ["charge"] * 2
    assert site.sql("SELECT id FROM vega_tasks WHERE root_id = :id AND canvas IS NOT NULL", id=resumed.id) == []


@task
def ships_after_a_failure():
    until(lambda: probe.notes("ran").count("ship") or vega.count(name=does, state="error", unresolved=True))
    return does("ship", 1)


@workflow
def undoes_what_has_a_link(link):
    does.apply_async(["charge"], link=link, undo=does.si("refund")).get()
    ships_after_a_failure.delay().get()


@pytest.mark.parametrize("how", ["join", "workflow"])
def test_a_failed_link_with_an_id_runs_again_after_the_task_that_was_undone(site, how):
    link = does.si("broken", 1).set(task_id=f"link in a {how}")
    if how == "join":
        branches = [does.si("charge").set(link=link), ships_after_a_failure.si()]
        handle = vega.wait_all(branches, compensate=does.si("refund"))
    else:
        handle = undoes_what_has_a_link.delay(link)
    reaches(handle, "error")
    comes_to_rest(site)
    assert acting.preview_resume(vega.runtime, handle.id).continues
    handle.resume().get(PATIENCE)
    comes_to_rest(site)
    assert Counter(probe.notes("ran")) == {"charge": 2, "broken": 2, "ship": 2, "refund": 1}


@task
def delivers():
    """Fails after the join beside it, which fails in the first run and succeeds in the second."""
    run = len(probe.notes("resumed"))
    if run < 2:
        until(lambda: vega.count(label="inner", state="success" if run else "error"))
        raise ValueError("it cannot be delivered")


def test_so_does_one_that_was_reused_before_it_was_compensated(site):
    inner = vega.wait_all.s([does.si("charge").set(link=record.s()), ships.si()], label="inner")
    handle = vega.wait_all([inner, delivers.si()], compensate=does.si("refund"))
    for _ in range(2):
        reaches(handle, "error")
        comes_to_rest(site)
        probe.note("resumed")
        handle = handle.resume()
    handle.get(PATIENCE)
    comes_to_rest(site)
    assert probe.notes("record") == ["charge"] * probe.notes("ran").count("charge") == ["charge"] * 2


def test_a_resume_waits_for_a_link_that_has_yet_to_be_sent(bare):
    by_hand.report_for_duty()
    join = vega.wait_all([echo.s("a").set(link=record.s()), echo.s("b")])
    first, second = (vega.handle(node.snapshot.id) for node in join.tree().children)
    by_hand.succeed(by_hand.claim(first), "a")
    by_hand.fail(by_hand.claim(second))
    with pytest.raises(NotResumable, match=f"what follows {first.id} has yet to be sent"):
        join.resume()
    reporter.report(vega.runtime, reports.take(vega.runtime.database, [first.id]))
    join.resume()
    assert [it.state for it in vega.find(name=record)] == ["queued", "cancelled"]
