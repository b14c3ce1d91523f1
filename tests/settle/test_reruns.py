"""Bodies that run again, and joins that are resumed, driven by hand."""

from contextlib import suppress

import pytest
from sqlalchemy import event

from tests.support import by_hand, vega
from tests.support.stock import add, echo, record
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.settle import pruning
from vega_celery.settle.attempts import Ending, How
from vega_celery.worker import running


@pytest.fixture(autouse=True)
def _by_hand(bare):
    by_hand.report_for_duty()
    vega.runtime.has_broker = False


def children(handle):
    return [vega.handle(node.snapshot.id) for node in handle.tree().children]


def finish(handle, value=None):
    by_hand.succeed(by_hand.claim(handle), value)


def recover(handle, claimed):
    running.commit(vega.runtime, claimed, Ending(How.LOST, by_body=False))
    return by_hand.claim(handle, claimed.epoch)


def test_an_open_join_borrows_a_branch_whose_id_exists():
    charge = echo.apply_async(("paid",), task_id="charge-42")
    with vega.open_join() as join:
        join.add(echo.s("paid").set(task_id="charge-42"))
    assert join.snapshot().state == "parked:deps"
    finish(charge, "paid")
    assert join.snapshot().data == ["paid"]


def test_a_resumed_open_join_runs_its_failed_branch_that_has_a_task_id():
    def body(claimed):
        with by_hand.body_of(claimed), vega.open_join() as join:
            branch = join.add(echo.s("paid").set(task_id="charge-42"))
        running.commit(vega.runtime, claimed, Ending(How.FOLLOWS, follows=join.id))
        return branch

    order = echo.delay()
    by_hand.fail(by_hand.claim(body(by_hand.claim(order))))
    again = order.resume()
    branch = body(by_hand.claim(again))
    assert (again.snapshot().state, branch.snapshot().state) == ("parked:deps", "queued")


def test_a_resumed_body_that_fails_again_cleans_up_again():
    def body(claimed):
        with by_hand.body_of(claimed):
            try:
                raise ValueError("it broke")
            except ValueError:
                refund = record.delay("refund")
        running.commit(vega.runtime, claimed, Ending(How.RAISED, b"null", clean_up=(refund.id,)))
        return refund

    order = echo.delay()
    finish(body(by_hand.claim(order)))
    assert body(by_hand.claim(order.resume())).snapshot().state == "queued"


def test_a_resume_waits_for_a_compensation_that_is_still_owed_below_it():
    lent = echo.delay()
    outer = vega.wait_all([vega.wait_all.s([echo.s("charge"), lent], compensate=record.s())])
    finish(children(children(outer)[0])[0], "paid")
    outer.cancel()
    with pytest.raises(NotResumable):
        outer.resume()


def test_pruning_keeps_what_an_unfinished_task_started_in_a_scope():
    def body(claimed):
        with by_hand.body_of(claimed), vega.scope():
            return echo.delay("charge")

    order = echo.delay()
    claimed = by_hand.claim(order)
    finish(body(claimed))
    pruning.prune(vega.runtime.database, 0)
    assert body(recover(order, claimed)).snapshot().state == "success"


def test_pruning_keeps_the_branches_of_an_unfinished_tasks_open_join():
    def body(claimed):
        with by_hand.body_of(claimed), vega.open_join() as join:
            return join.add(echo.s("charge"))

    order = echo.delay()
    claimed = by_hand.claim(order)
    finish(body(claimed))
    pruning.prune(vega.runtime.database, 0)
    assert body(recover(order, claimed)).snapshot().state == "success"


def test_a_recovered_body_adds_a_shared_branch_once():
    holder, order = echo.apply_async(key="rates"), echo.delay()
    claimed = by_hand.claim(order)
    with by_hand.body_of(claimed), suppress(SystemExit), vega.open_join() as join:
        join.add(echo.s().set(key="rates", on_conflict="share"))
        raise SystemExit
    with by_hand.body_of(recover(order, claimed)), vega.open_join() as join:
        join.add(echo.s().set(key="rates", on_conflict="share"))
    finish(holder, 7)
    assert join.snapshot().data == [7]


def test_a_resumed_body_adds_a_shared_branch_that_it_had_started():
    def body(claimed):
        with by_hand.body_of(claimed), vega.open_join() as join:
            branch = join.add(echo.s().set(key="rates", on_conflict="share"))
        running.commit(vega.runtime, claimed, Ending(How.FOLLOWS, follows=join.id))
        return branch

    order = echo.delay()
    by_hand.fail(by_hand.claim(body(by_hand.claim(order))))
    assert body(by_hand.claim(order.resume())).snapshot().state == "queued"


def test_a_resumed_body_takes_up_its_open_join_that_was_resumed_first():
    def body(claimed):
        with by_hand.body_of(claimed), vega.open_join() as join:
            join.add(echo.s("charge"))
        running.commit(vega.runtime, claimed, Ending(How.FOLLOWS, follows=join.id))
        return join

    order = echo.delay()
    join = body(by_hand.claim(order))
    by_hand.fail(by_hand.claim(children(join)[0]))
    finish(children(join.resume())[0], "paid")
    again = order.resume()
    body(by_hand.claim(again))
    assert again.snapshot().data == ["paid"]


def test_a_resumed_join_reuses_a_step_of_then_that_was_resumed_first():
    join = vega.wait_all([echo.s(1)], then=record.s().set(key="ledger"))
    branch, then = children(join)
    finish(branch, 1)
    by_hand.fail(by_hand.claim(then))
    finish(then.resume(), "booked")
    assert join.resume().snapshot().data == "booked"


def test_a_later_step_in_a_fed_join_is_not_resumed_with_the_joins_input():
    outer = vega.wait_all([echo.s(1) | vega.wait_all.s([add.s(1) | record.s()])])
    source, inner = children(outer)
    finish(source, 1)
    first, second = children(inner)
    by_hand.fail(by_hand.claim(first))
    with pytest.raises(NotResumable):
        second.resume()


def statements(call):
    seen, engine = [], vega.runtime.database.engine

    def note(*_):
        seen.append(None)

    event.listen(engine, "before_cursor_execute", note)
    try:
        call()
    finally:
        event.remove(engine, "before_cursor_execute", note)
    return len(seen)


def test_a_join_at_the_end_of_a_long_line_costs_no_more_than_an_early_one():
    line = [echo.delay()]
    costs = [statements(lambda: line.append(vega.wait_all([echo.s()], after=line[-1]))) for _ in range(30)]
    assert costs[-1] <= costs[3], costs


def test_a_join_that_waits_for_a_key_does_not_read_the_holders_branches():
    def cost(width):
        vega.wait_all([echo.s(n) | echo.s() for n in range(width)], key=f"batch-{width}")
        return statements(lambda: vega.wait_all([echo.s()], key=f"batch-{width}"))

    assert cost(40) <= cost(4)


def test_a_join_is_not_resumed_while_a_resumed_step_of_its_chain_runs():
    join = vega.wait_all([echo.s("charge") | record.s()])
    charge = children(join)[0]
    by_hand.fail(by_hand.claim(charge))
    by_hand.claim(charge.resume())
    with pytest.raises(NotResumable):
        join.resume()


def test_a_scope_opened_while_a_cancelled_body_handles_an_error_holds_its_tasks_back():
    order = echo.delay()
    claimed = by_hand.claim(order)
    order.cancel()
    with by_hand.body_of(claimed):
        try:
            raise ValueError("it broke")
        except ValueError:
            with vega.scope():
                fallback = echo.delay("charge the other card")
    assert fallback.snapshot().state in ("idle", "cancelled")


def test_a_resumed_body_does_not_reuse_a_join_over_other_tasks():
    def body(claimed, price):
        with by_hand.body_of(claimed):
            quote = echo.delay(price)
            join = vega.wait_all([quote])
        finish(quote, price)
        return join

    order = echo.delay()
    claimed = by_hand.claim(order)
    body(claimed, 10)
    by_hand.fail(claimed)
    assert body(by_hand.claim(order.resume()), 12).snapshot().data == [12]


def test_a_borrowed_branch_is_added_once_when_the_commits_reply_is_lost(monkeypatch):
    lent, apply = echo.delay(), vega.runtime.apply
    with vega.open_join() as join, monkeypatch.context() as patch:
        patch.setattr(vega.runtime, "apply", lambda *given: (apply(*given), apply(*given))[1])
        join.add(lent)
    finish(lent, 7)
    assert join.snapshot().data == [7]
