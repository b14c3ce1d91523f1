"""A park and what would wake it, on two connections at the same instant. The fixture checks the store afterwards."""

from contextlib import closing
from functools import partial
from itertools import cycle, islice

from sqlalchemy.orm import Session

from tests.support import by_hand, path
from tests.support.current import vega, workflow
from tests.support.races import race as race
from tests.support.stock import echo
from vega_celery import TaskCancelled, WaitTimeout, current_context
from vega_celery.runtime import codec
from vega_celery.settle import timers
from vega_celery.settle.attempts import How

ROUNDS = 100
WOKEN_ONCE = ["idle", "queued", "running", "parked:deps", "queued"]


@workflow
def by_hand_only():
    raise AssertionError("each test gives the body")


def waits_for(target, timeout=3600):
    """A body. `target` gives the handle."""

    def body():
        try:
            return target().get(timeout=timeout)
        except (WaitTimeout, ValueError, TaskCancelled) as error:
            return type(error).__name__

    return body


def about_to_park(body):
    """A workflow whose body has come to its wait, and the function that commits its park."""
    handle = by_hand_only.delay()
    claim = by_hand.claim(handle)
    ending = by_hand.stretch(claim, body)
    assert ending.how is How.PARKS
    return handle, partial(by_hand.end, claim, ending)


def run_to_its_end(claim, body):
    """Whether the body returned."""
    ending = by_hand.stretch(claim, body)
    by_hand.end(claim, ending)
    return ending.how is How.RETURNED


def replayed(handle, body):
    claim = by_hand.claim_again(handle)
    ending = by_hand.stretch(claim, body)
    assert ending.how is How.RETURNED
    return codec.decode(ending.value, None)


def was_woken_by_its_park(site, handle):
    times = "SELECT at FROM vega_events WHERE task_id = :id ORDER BY seq DESC LIMIT 2"
    return len(set(site.sql(times, id=handle.id))) == 1


def test_a_resolve_against_the_park(bare, race):
    for number in range(ROUNDS):
        promise = partial(vega.promise, f"paid-{number}")
        handle, park = about_to_park(body := waits_for(promise))
        assert race.run(partial(promise().resolve, number), park)[0] is True
        assert path(handle) == WOKEN_ONCE
        race.score(was_woken_by_its_park(bare, handle))
        assert replayed(handle, body) == number


def test_a_first_resolve_against_the_whole_stretch(race):
    """Both sides write the promise's row."""
    for number in range(ROUNDS):
        promise = partial(vega.promise, f"paid-{number}")
        body, handle = waits_for(promise), by_hand_only.delay()
        run = partial(run_to_its_end, by_hand.claim(handle), body)
        has_decided, has_returned = race.run(lambda promise=promise, number=number: promise().resolve(number), run)
        race.score(has_returned)
        assert has_decided is True
        assert (handle.get(0) if has_returned else replayed(handle, body)) == number


def test_a_staged_resolve_against_the_park(bare, race):
    engine = bare.engine()
    for number in range(ROUNDS):
        promise = partial(vega.promise, f"paid-{number}")
        handle, park = about_to_park(body := waits_for(promise))

        def resolve(promise=promise, number=number):
            with closing(Session(engine)) as session:
                with vega.transaction(session):
                    assert promise().resolve(number) is None
                session.commit()

        race.run(resolve, park)
        # The caller admits its decision a moment after the commit, or else upkeep does.
        staged = [task_id for (task_id,) in bare.sql("SELECT id FROM vega_tasks WHERE state = 'idle'")]
        vega.runtime.apply(partial(timers.wake, ids=staged, early=True))
        assert path(handle) == WOKEN_ONCE
        race.score(was_woken_by_its_park(bare, handle))
        assert replayed(handle, body) == number
    engine.dispose()


def ends(value):
    """Each way for a task to end, with what its waiter sees."""
    return [
        (partial(by_hand.succeed, value=value), value),
        (by_hand.fail, "ValueError"),
        (by_hand.halt, "TaskCancelled"),
    ]


def test_the_end_of_a_child_or_of_another_task_against_the_park(bare, race):
    # On PostgreSQL a success takes one statement, unless the task is watched by then.
    for number, (end, expected) in enumerate(islice(cycle(ends("shipped")), ROUNDS)):
        other = echo.delay() if number % 2 else None
        handle, park = about_to_park(body := waits_for(lambda other=other: other or echo.delay()))
        target = other or vega.handle(handle.tree().children[0].snapshot.id)
        race.run(partial(end, by_hand.claim(target)), park)
        assert path(handle) == WOKEN_ONCE
        race.score(was_woken_by_its_park(bare, handle))
        assert replayed(handle, body) == expected


def test_a_timeout_that_falls_due_as_it_parks(bare, race):
    for number in range(ROUNDS):
        handle, park = about_to_park(body := waits_for(partial(vega.promise, f"paid-{number}")))
        race.run(partial(by_hand.reach_timers, handle), park)
        is_still_parked = handle.snapshot().state == "parked:deps"
        race.score(is_still_parked)
        if is_still_parked:
            assert bare.sql("SELECT 1 FROM vega_tasks WHERE id = :id AND wake_at > 0", id=handle.id)
            by_hand.reach_timers(handle)
        assert path(handle) == WOKEN_ONCE
        assert replayed(handle, body) == "WaitTimeout"


def test_a_cancel_against_the_park(bare, race):
    def body():
        current_context().step(str, "charged", undo=echo.s())
        echo.apply_async(countdown=3600).get()

    for _ in range(ROUNDS):
        handle, park = about_to_park(body)
        outcome, _ = race.run(handle.cancel, park)
        race.score(outcome == "requested")
        assert path(handle)[3:] == [{"requested": "cancelling", "cancelled": "parked:deps"}[outcome], "cancelled"]
        assert [it.snapshot.state for it in handle.tree().children] == ["cancelled", "queued"]


def test_a_timeout_against_the_end_gives_every_replay_one_answer(bare, race):
    for number in range(ROUNDS):
        target = echo.delay() if number % 2 else vega.promise(f"paid-{number}")
        end = partial(by_hand.succeed, by_hand.claim(target), 1) if number % 2 else partial(target.resolve, 1)
        seen = []

        def body(seen=seen, target=target):
            seen.append(waits_for(lambda: target)())
            current_context().sleep(3600)

        handle, park = about_to_park(body)
        park()
        race.run(end, partial(by_hand.reach_timers, handle))
        assert path(handle) == WOKEN_ONCE
        order = "SELECT task_id FROM vega_events WHERE task_id IN (:one, :other) ORDER BY seq DESC LIMIT 1"
        has_ended_first = bare.sql(order, one=target.id, other=handle.id) == [(handle.id,)]
        race.score(has_ended_first)

        run_to_its_end(by_hand.claim_again(handle), body)
        by_hand.reach_timers(handle)
        replayed(handle, body)
        assert seen == [1 if has_ended_first else "WaitTimeout"] * 2


def test_a_cancel_against_a_step_undoes_it_exactly_if_it_ran(race):
    for _ in range(ROUNDS):
        handle, ran = by_hand_only.delay(), []
        claim = by_hand.claim(handle)

        def body(ran=ran):
            current_context().step(lambda: ran.append("charged"), undo=echo.s())
            current_context().sleep(3600)

        race.run(handle.cancel, partial(run_to_its_end, claim, body))
        race.score(not ran)
        assert handle.snapshot().state == "cancelled"
        assert len(handle.tree().children) == len(ran)


def test_of_two_workflows_that_park_on_each_other_one_fails_and_the_other_is_woken(race):
    for _ in range(ROUNDS // 2):
        one, other = handles = by_hand_only.delay(), by_hand_only.delay()
        parks = []
        for handle, target in ((one, other), (other, one)):
            claim = by_hand.claim(handle)
            parks.append(partial(by_hand.end, claim, by_hand.stretch(claim, target.get)))
        race.run(*parks)
        race.score(one.snapshot().state == "queued")
        found = {(handle.snapshot().state, type(handle.snapshot().error).__name__) for handle in handles}
        assert found == {("error", "WaitCycle"), ("queued", "NoneType")}
