"""Two connections at the same instant, over hundreds of rounds. The fixture checks the store afterwards."""

from functools import partial
from itertools import cycle, islice, product

from tests.support import by_hand, path, vega
from tests.support.races import race as race
from tests.support.stock import echo
from vega_celery import Failure
from vega_celery.runtime import codec

ROUNDS = 200


def test_cancel_against_claim(race):
    for _ in range(ROUNDS):
        handle = echo.delay()
        outcome, claim = race.run(handle.cancel, by_hand.delivery(handle))
        race.score(claim is None)
        if claim is None:
            assert (outcome, path(handle)) == ("cancelled", ["idle", "queued", "cancelled"])
        else:
            assert (outcome, path(handle)) == ("requested", ["idle", "queued", "running", "cancelling"])


def test_cancel_against_success(race):
    for _ in range(ROUNDS // 2):
        handle = echo.delay()
        claim = by_hand.claim(handle)
        outcome, settled = race.run(handle.cancel, lambda claim=claim: by_hand.succeed(claim))
        race.score(settled.is_cancelled)
        expected = ("requested", ["cancelling", "success"]) if settled.is_cancelled else ("too-late", ["success"])
        assert (outcome, path(handle)[3:]) == expected


def test_cancel_against_a_grandchilds_start(race):
    for _ in range(ROUNDS):
        root = echo.delay()
        claim = by_hand.claim(echo.apply_async(parent=root))

        def start(claim=claim):
            with by_hand.body_of(claim):
                return echo.delay()

        _, grandchild = race.run(root.cancel, start)
        snapshot = grandchild.snapshot()
        assert (snapshot.state, snapshot.reason, snapshot.cause_id) == ("cancelled", "parent", root.id)
        race.score("queued" not in path(grandchild))


def test_the_last_two_arrivals_together_dispatch_the_join_once(bare, race):
    # On PostgreSQL a success may be counted by one statement, and a failure takes the settle step.
    pairs = cycle(product(["value", Failure], repeat=2))
    for outcomes in islice(pairs, ROUNDS):
        join = vega.wait_all([echo.s(), echo.s()], then=echo.s(), tolerate=2)
        one, other = claims = [by_hand.claim(vega.handle(node.snapshot.id)) for node in join.tree().children]
        ends = (by_hand.fail if it is Failure else partial(by_hand.succeed, value=it) for it in outcomes)
        race.run(*map(partial, ends, claims))
        assert path(join) == ["idle", "parked:deps", "queued"]
        last = "SELECT task_id FROM vega_events WHERE task_id IN (:one, :other) ORDER BY seq DESC LIMIT 1"
        race.score(bare.sql(last, one=one.id, other=other.id) == [(other.id,)])
        merged = codec.decode(by_hand.claim(join).input, None)
        assert tuple(Failure if isinstance(it, Failure) else it for it in merged) == outcomes


def test_a_new_dependency_against_that_tasks_end(bare, race):
    for end, state in islice(cycle([(by_hand.succeed, "queued"), (by_hand.fail, "cancelled")]), ROUNDS):
        first = echo.delay()
        claim = by_hand.claim(first)
        second, _ = race.run(lambda first=first: echo.apply_async(after=first), partial(end, claim))
        assert path(second) == ["idle", "parked:deps", state]
        race.score(bare.sql("SELECT watched FROM vega_tasks WHERE id = :id", id=first.id)[0].watched)


def test_two_starts_with_one_id_make_one_task_and_one_message(bare, race):
    vega.runtime.has_broker = True
    ids = [f"order-{number}" for number in range(ROUNDS // 4)]
    for task_id in ids:
        one, other = race.run(
            lambda task_id=task_id: echo.apply_async(task_id=task_id, label="one"),
            lambda task_id=task_id: echo.apply_async(task_id=task_id, label="other", countdown=-1),
        )
        assert one.id == other.id == task_id
        assert path(one) == ["idle", "queued"]
        race.score(one.snapshot().label == "one")
    assert [message.headers["id"] for message in bare.take_messages()] == ids
