"""The result backend, Celery's events and next steps, through cancels, joins, duplicates and crashes."""

import pytest
from celery import chord
from celery.exceptions import ChordError, TimeLimitExceeded, WorkerLostError

from tests.adoption.apps import backend_reaches, comes_to_rest, in_backend
from tests.adoption.monitoring import monitoring
from tests.adoption.steps import delegates, errback, plain_add, plain_record, total
from tests.support import PATIENCE, crashes, probe, reaches, task, until, vega
from tests.support.stock import add, die, echo, fail, gated, record, record_failed
from vega_celery import JoinFailed

CONF = {"vega_lease_seconds": 2, "vega_max_recoveries": 1, "task_send_sent_event": True}
WORKER = ["--task-events"]


@task(ignore_result=True)
def unheard(value):
    return value


@task(bind=True)
def progresses(self):
    self.update_state(state="COUNTING", meta={"current": 1, "total": 4})
    probe.hold("a")


def note_what_was_sent(self, exc, task_id, args, kwargs, einfo):
    probe.note("on_retry", [self.backend.get_state(task_id), probe.notes("sent").count(task_id)])


@task(bind=True, on_retry=note_what_was_sent)
def retries_once(self):
    if not self.request.retries:
        raise self.retry(countdown=0)


@pytest.fixture
def monitor(backed):
    with monitoring(backed.app) as monitor:
        yield monitor


def test_an_ordinary_task_has_celerys_own_events(backed, monitor):
    handle = add.delay(1, 2)
    seen = monitor.shows(handle, "SUCCESS")
    assert (seen.name, seen.args, seen.result) == ("stock.add", "(1, 2)", "3")
    comes_to_rest(backed)
    monitor.shows(echo.delay(), "SUCCESS")
    kinds = sorted(event["type"] for event in monitor.events if event["uuid"] == handle.id)
    assert kinds == ["task-received", "task-sent", "task-started", "task-succeeded"]


def test_a_cancelled_tree_is_revoked(backed, monitor):
    child = gated.s("a")
    handles = [child.freeze(), parent := delegates.delay(child)]
    handles.append(echo.apply_async(after=parent))
    probe.noted("a")
    parent.cancel()
    for handle in handles:
        backend_reaches(handle, "REVOKED")
        monitor.shows(handle, "REVOKED")


def test_a_cancel_that_the_body_outlives_is_a_success(backed, monitor):
    handle = gated.delay("a", heed=False)
    probe.noted("a")
    handle.revoke()
    probe.release("a")
    assert backend_reaches(handle, "SUCCESS").result == "a"
    monitor.shows(handle, "SUCCESS")


def test_terminate_is_revoked(backed, monitor):
    result = (gated.s("a", heed=False) | plain_record.s()).delay()
    probe.noted("a")
    result.parent.revoke(terminate=True)
    backend_reaches(result.parent, "REVOKED")
    backend_reaches(result, "REVOKED")
    monitor.shows(result.parent, "REVOKED")


@pytest.mark.parametrize("width", [2, 70], ids=["narrow", "wide"])
def test_a_join_and_its_branches_are_reported(backed, monitor, width):
    join = vega.wait_all([echo.s(number) for number in range(width)])
    assert backend_reaches(join, "SUCCESS").result == list(range(width))
    branch = join.tree().children[1].snapshot
    assert backend_reaches(branch, "SUCCESS").result == 1
    monitor.shows(join, "SUCCESS")
    monitor.shows(branch, "SUCCESS")


def test_a_failed_join_is_a_failure(backed, monitor):
    join = vega.wait_all([fail.s("no stock")], then=echo.s())
    error = backend_reaches(join, "FAILURE").result
    assert isinstance(error, JoinFailed)
    assert "no stock" in str(error)
    assert "no stock" in monitor.shows(join, "FAILURE").exception


def test_a_recovered_task_is_never_called_failed(backed, monitor):
    result = (die.s("a").on_error(errback.s()) | plain_record.s()).delay()
    assert result.get(PATIENCE) == "a"
    monitor.shows(result.parent, "SUCCESS")
    assert "task-failed" not in [event["type"] for event in monitor.events]
    assert (probe.notes("errback"), probe.notes("record")) == ([], ["a"])


def test_a_task_lost_for_good_fails_its_chain_and_chord(backed, monitor):
    lost = die.s("a", times=9).on_error(errback.s())
    handle = lost.freeze()
    result = chord([lost | plain_record.s(), echo.s()], plain_record.s()).delay()
    assert isinstance(backend_reaches(handle, "FAILURE").result, WorkerLostError)
    assert isinstance(backend_reaches(result, "FAILURE").result, ChordError)
    monitor.shows(handle, "FAILURE")
    comes_to_rest(backed)
    assert probe.notes("errback") == [[handle.id, "WorkerLostError", 1]]


def test_a_hard_time_limit_ends_the_chain(backed):
    result = (gated.s("a", heed=False).set(time_limit=1) | plain_record.s()).delay()
    assert isinstance(backend_reaches(result, "FAILURE").result, TimeLimitExceeded)
    comes_to_rest(backed)


def test_the_backend_says_retry_before_the_next_attempt_is_sent(backed):
    handle = retries_once.delay()
    backend_reaches(handle, "SUCCESS")
    assert probe.notes("on_retry") == [["RETRY", 0]]
    assert probe.noted("sent") == [handle.id]


def test_update_state_shows_as_progress_and_in_the_backend(backed):
    handle = progresses.delay()
    progress = until(lambda: handle.snapshot().progress)
    assert (progress.done, progress.total) == (1, 4)
    assert (handle.state, handle.info) == ("COUNTING", {"current": 1, "total": 4})
    assert backend_reaches(handle, "COUNTING").info == handle.info


def test_ignore_result_is_honoured_except_for_a_joins_branches(backed):
    handle = unheard.delay(1)
    assert vega.wait_all([unheard.s(2)]).get(PATIENCE) == [2]
    comes_to_rest(backed)
    assert (handle.snapshot().data, in_backend(handle).state) == (None, "PENDING")


def test_a_duplicate_message_sends_no_second_step_link_or_chord_part(backed):
    first = add.s(1, 1).set(queue="aside", link=plain_record.s(name="link"))
    chained = (first | plain_record.s()).delay()
    joined = chord([echo.s(1).set(queue="aside"), gated.s("a", 2)], total.s()).delay()
    for message in backed.take_messages("aside") * 2:
        backed.deliver(message)
    probe.noted("skipped", 2)
    probe.release("a")
    assert (chained.get(PATIENCE), joined.get(PATIENCE)) == (2, 3)
    comes_to_rest(backed)
    assert probe.noted("link") == probe.notes("record") == [2]


@pytest.mark.parametrize("first", [echo, unheard], ids=["kept", "ignore_result"])
def test_what_follows_is_sent_once_when_the_process_dies_after_the_commit(backed, first):
    crashes.arm("after settle")
    result = (first.s(1).set(link=record.s(name="link")) | plain_add.s(1) | plain_record.s()).delay()
    crashes.happened("after settle")
    assert result.get(PATIENCE) == 2
    comes_to_rest(backed)
    assert (probe.notes("link"), probe.notes("record")) == ([1], [2])


def test_tracked_steps_start_once_when_the_process_dies_between_two_of_them(backed):
    crashes.arm("after publish")
    result = (echo.s(1).set(link=[record.s(name="link"), record.s(name="other")]) | record.s()).delay()
    crashes.happened("after publish")
    assert result.get(PATIENCE) == 1
    comes_to_rest(backed)
    assert [probe.notes(name) for name in ("link", "other", "record")] == [[1], [1], [1]]


def test_a_linked_chain_starts_once_when_the_process_dies_after_sending_it(backed):
    crashes.arm("after publish")
    echo.apply_async([1], link=record.s(name="link") | record.s())
    crashes.happened("after publish")
    probe.noted("record")
    comes_to_rest(backed)
    assert (probe.notes("link"), probe.notes("record")) == ([1], [1])


def test_a_tracked_errback_starts_once_when_the_process_dies_after_sending_it(backed):
    crashes.arm("after publish")
    handle = fail.apply_async(link_error=record_failed.s())
    crashes.happened("after publish")
    reaches(handle, "error")
    comes_to_rest(backed)
    assert probe.notes("errback") == [handle.id]


def test_a_chord_fires_when_its_last_members_process_dies_after_the_commit(backed):
    crashes.arm("after settle")
    result = chord([echo.s(1), plain_add.s(1, 1)], record.s()).delay()
    crashes.happened("after settle")
    assert result.get(PATIENCE) == [1, 2]
    comes_to_rest(backed)
    assert probe.notes("record") == [[1, 2]]


def test_an_errback_is_called_when_the_process_dies_after_committing_the_failure(backed):
    crashes.arm("after settle")
    handle = fail.apply_async(["no stock"], link_error=errback.s())
    assert str(backend_reaches(handle, "FAILURE").result) == "no stock"
    comes_to_rest(backed)
    assert [call[:2] for call in probe.notes("errback")] == [[handle.id, "ValueError"]]
