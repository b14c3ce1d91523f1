"""A task's story, in `why`, `timeline`, `events` and on its page. The test itself plays the worker."""

import json
from contextlib import suppress
from datetime import datetime

import pytest
from celery.exceptions import Retry

from tests.support import by_hand, vega
from tests.support.commands import report, run
from tests.support.joined import child
from tests.support.stock import echo
from tests.web.conftest import Page, client_of
from vega_celery.runtime import ambient
from vega_celery.settle import cancelling, recovery
from vega_celery.store import workers
from vega_celery.worker import endings


@pytest.fixture
def told(bare):
    """What `why`, `timeline` and the page say."""
    by_hand.report_for_duty()
    client = client_of(bare)
    return lambda it: [run(bare, "why", it.id), run(bare, "timeline", it.id), Page(client.get(f"/tasks/{it.id}")).text]


def in_all(texts, words):
    assert [text for text in texts if words not in text] == []
    return True


def spans(site, handle):
    def seconds(span):
        return round((datetime.fromisoformat(span["end"]) - datetime.fromisoformat(span["start"])).total_seconds())

    found = report(site, "timeline", handle.id)["tasks"][0]["spans"]
    return [("lost" if it["is_lost"] else it["state"], it["attempt"], seconds(it)) for it in found]


def retry(claim, error):
    with by_hand.body_of(claim):
        by_hand.end(claim, endings.of_exception(ambient.current().attempt, Retry(exc=error, when=0)))


def test_an_attempt_is_lost_from_its_workers_last_heartbeat(bare, told):
    by_hand.claim(handle := echo.delay())
    bare.sql("UPDATE vega_events SET at = (SELECT started_at - 3600 FROM vega_tasks)")
    bare.sql("UPDATE vega_tasks SET started_at = started_at - 3600, created_at = created_at - 3600")
    bare.sql("UPDATE vega_workers SET seen_at = (SELECT started_at + 2 FROM vega_tasks), expires_at = 0")
    for is_recovered in (False, True):
        ran, (lost, attempt, silent), *rest = spans(bare, handle)
        assert (ran, lost, attempt, silent // 60) == (("running", 1, 2), "lost", 1, 59 if silent < 3600 else 60)
        assert [it[:2] for it in rest] == [("queued", 2)] * is_recovered
        in_all(told(handle)[not is_recovered :], "lost attempt 1 on by-hand, which was silent for")
        held = workers.held_by(vega.runtime.database, by_hand.WORKER_ID)
        vega.runtime.apply(lambda work, held=held: recovery.reap(work, by_hand.WORKER_ID, held, b""))
    assert "(recovered, for attempt 2, attempt 1 was lost on by-hand)" in run(bare, "events", handle.id)


def test_each_retrys_exception_and_a_wait_for_a_key_are_kept(bare, told):
    holding = by_hand.claim(echo.apply_async(key="acct-7", task_id="holder"))
    handle = echo.apply_async(key="acct-7")
    by_hand.succeed(holding)
    retry(by_hand.claim(handle), TimeoutError("the bank is slow"))
    assert "for attempt 2" in run(bare, "ls", "--state", "queued")
    retry(by_hand.claim_again(handle), KeyError("cents"))
    by_hand.succeed(by_hand.claim_again(handle))
    texts = told(handle)
    in_all(texts, "retried after attempt 1 raised TimeoutError: the bank is slow")
    in_all(texts, "retried after attempt 2 raised KeyError: 'cents'")
    in_all(texts, 'for the key "acct-7", held by')
    in_all(texts, "holder")
    numbered = [(state, attempt) for state, attempt, _ in spans(bare, handle)]
    assert numbered == [("parked:coordinator", 1), *((it, n) for n in (1, 2, 3) for it in ("queued", "running"))]
    assert "retry, for attempt 3, after KeyError: 'cents'" in texts[-1]
    assert next(it.detail.error for it in handle.events() if it.reason == "retry") == "TimeoutError: the bank is slow"
    handle.forget()
    assert "bank" not in "".join(told(handle))


def test_a_join_is_held_up_by_what_has_been_under_way_the_longest_and_never_by_what_was_reused(bare, told):
    def held_up_by(join):
        return report(bare, "timeline", join.id)["tasks"][0]["held_up_by"]

    join = vega.wait_all({"task": echo.s(), "nested": vega.wait_all.s([echo.s()])})
    by_hand.claim(child(join, 0))
    assert held_up_by(join) == child(join, 1).id

    join = vega.wait_all({"paid": echo.s(), "packed": echo.s()}, then=echo.s())
    for number in (0, 1):
        by_hand.succeed(by_hand.claim(child(join, number)))
    by_hand.fail(by_hand.claim(join))
    resumed = join.resume()
    reused = child(resumed, 0).snapshot()
    assert held_up_by(resumed) is None and reused.is_reused and reused.finished_at == reused.created_at
    _, timeline, page = told(resumed)
    assert timeline.count("reused") == page.count("success reused") == 2 and "up the join" not in page
    assert "Reused from" in told(reused)[-1] and "was resumed as" in told(join)[0]


def test_a_failed_compensation_and_an_ignored_cancel_are_told_at_the_root(bare, told):
    with by_hand.body_of(claim := by_hand.claim(root := echo.delay())):
        join = vega.wait_all([echo.s()], compensate=echo.s().set(label="refund") | echo.s())
    by_hand.follow(claim, join)
    deaf = by_hand.claim(child(join, 0))
    root.cancel()
    by_hand.succeed(deaf)
    assert in_all(told(root)[1:], "ignored its cancel (parent)") and "ignored its" in run(bare, "tree", root.id)
    assert told(root)[0].endswith("was cancelled (abort) by a request to cancel it.\n")
    by_hand.fail(by_hand.claim(refund := child(join, 1)), OSError("no bank"))
    why, _, page = told(root)
    assert why.count("The compensation of") == 1 and in_all([why, page], '"refund"')
    assert "which failed with OSError: no bank; resume it with `vega resume" in why
    by_hand.succeed(by_hand.claim(refund.resume()))
    assert "compensation" not in told(root)[0]


def test_an_abort_says_what_caused_it(told):
    expired, asked = echo.apply_async(expires=0.001), echo.apply_async(expires=3600)
    vega.runtime.apply(lambda work: cancelling.drop(work, expired.id, 0, None))
    asked.cancel()
    with suppress(KeyError), vega.scope() as raised:
        raise KeyError
    with vega.scope() as stopped:
        echo.delay()
    stopped.cancel()
    causes = [told(it)[0].partition("(abort) by ")[2].strip() for it in (expired, asked, raised, stopped)]
    assert causes == ["its expiry.", "a request to cancel it.", "an exception in its block.", "a request to cancel it."]


def test_an_items_page_has_its_place_and_opens_a_large_result(bare, told):
    value, client = {"rows": ["Müller <b>"] * 1000}, client_of(bare)
    join = vega.wait_all({"acme": echo.s(), "bolt": echo.s()})
    by_hand.succeed(by_hand.claim(item := child(join, 1)), value)
    assert "[bolt] stock.echo" in told(item)[-1] and "Branch bolt" in told(item)[-1]
    assert "Branch 0" in told(child(vega.map(echo, [7]), 0))[-1]
    (link,) = (it for it in Page(client.get(f"/tasks/{item.id}")).links if it.startswith("/result/"))
    opened = client.get(link)
    assert json.loads(opened.text) == value and opened.headers["Content-Type"].startswith("text/plain")
