"""`forget()`, `get(on_message=...)` and what a result shows on the way, with a result backend and without."""

import pytest
from celery import group

from tests.adoption.apps import comes_to_rest, in_backend, steps_of
from tests.adoption.variants import EVERY_STORE, needs_backend, shared_site
from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.stock import echo, fail, gated, record

CONF = {"vega_lease_seconds": 2}
_shared_site = shared_site(params=EVERY_STORE)


@task(bind=True)
def counts(self):
    if self.request.retries:
        return "done"
    for done in (1, 2):
        self.update_state(state="COUNTING", meta={"done": done})
        probe.hold(f"heard {done}")
    raise self.retry(exc=ValueError("not yet"), countdown=0, queue="aside")


@task(bind=True)
def retries(self):
    raise self.retry(exc=ValueError("not yet"), countdown=3600)


@task(ignore_result=True)
def unheard():
    pass


def is_erased(site, task_id):
    ((stored,),) = site.sql("SELECT result FROM vega_tasks WHERE id = :id", id=task_id)
    return b"secret" not in bytes(stored or b"") and vega.handle(task_id).snapshot().data is None


def test_forget_erases_the_value_and_keeps_the_state(site):
    handle, other = echo.delay("secret"), echo.delay("secret")
    assert handle.get(PATIENCE) == other.get(PATIENCE) == "secret"
    comes_to_rest(site)
    handle.forget()
    assert (is_erased(site, handle.id), is_erased(site, other.id)) == (True, False)
    for reader in (handle, vega.handle(handle.id)):
        assert (reader.state, reader.result, reader.get(PATIENCE)) == ("SUCCESS", None, None)
    handle.forget()


@needs_backend
def test_forget_reaches_the_backend_even_straight_after_the_end(site):
    handle = vega.wait_all([echo.s("secret")])
    handle.get(PATIENCE)
    handle.forget()
    comes_to_rest(site)
    until(lambda: is_erased(site, handle.id), "the value to go")
    until(lambda: site.sql("SELECT 1 FROM vega_forgotten") == [], "the last look at it")
    until(lambda: in_backend(handle).result is None, "the backend to be told, which follows that commit")


def test_forget_on_a_chain_or_group_reaches_every_task(site):
    chained, grouped = (echo.s("secret") | echo.s()).delay(), group(echo.s("secret"), echo.s("secret")).delay()
    assert (chained.get(PATIENCE), grouped.get(PATIENCE)) == ("secret", ["secret"] * 2)
    comes_to_rest(site)
    chained.forget()
    grouped.forget()
    assert [is_erased(site, it.id) for it in (*steps_of(chained), *grouped.results)] == [True] * 4


@pytest.mark.parametrize("is_borrowed", [False, True], ids=["a branch", "a borrowed branch"])
def test_a_forgotten_value_stays_until_its_join_has_ended(site, is_borrowed):
    branch = echo.s("secret")
    handle = branch.delay() if is_borrowed else branch.freeze()
    join = vega.wait_all([handle if is_borrowed else branch, gated.s("a")], then=echo.s())
    reaches(handle, "success")
    handle.forget()
    probe.release("a")
    assert join.get(PATIENCE) == ["secret", "a"]
    until(lambda: is_erased(site, handle.id), "the value to go")


def test_a_forgotten_value_still_reaches_a_compensation(site):
    handle = echo.delay("secret")
    vega.wait_all([handle, gated.s("a", fails=True)], compensate=record.s())
    reaches(handle, "success")
    handle.forget()
    probe.release("a")
    assert probe.noted("record")[0][0] == "secret"
    until(lambda: is_erased(site, handle.id), "the value to go")


def test_a_dependent_does_not_need_the_value(site):
    handle = echo.delay("secret")
    dependent = gated.apply_async(["a"], after=handle)
    probe.noted("a")
    until(lambda: not site.sql("SELECT 1 FROM vega_tasks WHERE id = :id AND report_at IS NOT NULL", id=handle.id))
    handle.forget()
    assert is_erased(site, handle.id)
    probe.release("a")
    assert dependent.get(PATIENCE) == "a"


def test_on_message_hears_custom_states_a_retry_and_the_end(site):
    heard = []

    def hear(message):
        if message["status"] not in ("PENDING", "STARTED"):
            heard.append((message["task_id"], message["status"], repr(message["result"])))
        if message["status"] == "COUNTING":
            probe.release(f"heard {message['result']['done']}")
        elif message["status"] == "RETRY":
            site.deliver(*until(lambda: site.take_messages("aside")))

    handle = counts.delay()
    assert handle.get(PATIENCE, on_message=hear) == "done"
    assert heard == [
        (handle.id, "COUNTING", "{'done': 1}"),
        (handle.id, "COUNTING", "{'done': 2}"),
        (handle.id, "RETRY", "ValueError('not yet')"),
        (handle.id, "SUCCESS", "'done'"),
    ]


def test_on_message_hears_a_failure_before_it_is_raised(site):
    heard = []
    with pytest.raises(ValueError, match="it broke"):
        fail.delay().get(PATIENCE, on_message=heard.append)
    assert [message["status"] for message in heard][-1:] == ["FAILURE"]


def test_during_a_retry_the_result_is_its_exception(site):
    handle = retries.delay()
    until(lambda: handle.state == "RETRY")
    assert repr(handle.result) == repr(handle.info) == "ValueError('not yet')"
    assert "self.retry" in handle.traceback


def test_a_result_says_whether_it_is_ignored(site):
    results = [unheard.delay(), echo.apply_async(ignore_result=True), echo.delay()]
    assert [result.ignored for result in results] == [True, True, False]
