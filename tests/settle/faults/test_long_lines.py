"""A line of tasks, each `after=` the last: the search for cycles costs the same at any length, and misses none."""

from contextlib import contextmanager

import pytest
from sqlalchemy import event

from tests.support import by_hand, vega
from tests.support.stock import echo
from vega_celery import WaitCycle
from vega_celery.store import floors

SHORT, LONG = 12, 40


@pytest.fixture(autouse=True)
def no_floors(monkeypatch):
    """A floor rises now and then, with a statement of its own."""
    monkeypatch.setattr(floors, "is_due", lambda number: False)


@contextmanager
def statements():
    made, engine = [], vega.runtime.database.engine

    def before(connection, cursor, statement, *_):
        if "pg_try_advisory" not in statement:  # not needed when two random ids happen to share a stripe
            made.append(statement)

    event.listen(engine, "before_cursor_execute", before)
    yield made
    event.remove(engine, "before_cursor_execute", before)


def assert_flat(add, beside=lambda: None):
    """`add(last)` gives the next of the line."""
    costs, last = [], echo.delay()
    for _ in range(LONG):
        beside()
        with statements() as made:
            last = add(last)
        costs.append(len(made))
    # A row is read a second time only if its stripe is not yet held, which is down to chance.
    assert min(costs[-3:]) <= max(costs[SHORT - 3 : SHORT]), costs
    return last


BRANCHES = {
    "task": lambda last: echo.s().set(after=last),
    "keyed task": lambda last: echo.s().set(after=last, key="other"),
    "chain": lambda last: echo.si().set(after=last) | echo.s(),
    "join": lambda last: vega.wait_all.s([echo.s()], after=last),
    "handle": lambda last: echo.apply_async(after=last),
    "task after another": lambda last: echo.s().set(after=echo.apply_async(after=last)),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_keyed_open_join_whose_key_has_ever_more_waiters(bare, branch):
    with vega.open_join(key="k") as join:
        assert_flat(lambda last: join.add(BRANCHES[branch](last)), lambda: echo.apply_async(key="k"))


@pytest.mark.parametrize("awaited", ["by nothing", "by dependents", "by borrowers"])
def test_open_join_with_a_chain_as_then(bare, awaited):
    waiter = {
        "by nothing": lambda: None,
        "by dependents": lambda: echo.apply_async(after=join),
        "by borrowers": lambda: vega.wait_all([join]),
    }[awaited]
    with vega.open_join(key="k", then=echo.s() | echo.s()) as join:
        assert_flat(lambda last: join.add(echo.s().set(after=last)), waiter)


@pytest.mark.parametrize("nested", [False, True])
def test_scope_with_ever_more_dependents(bare, nested):
    def add(last):
        if not nested:
            return echo.apply_async(after=last)
        with vega.scope():
            return echo.apply_async(after=last)

    with vega.scope() as scope:
        assert_flat(add, lambda: echo.apply_async(after=scope, parent=None))


def test_keyed_parent_that_has_returned_the_join(bare):
    parent = by_hand.claim(echo.apply_async(key="k"))
    with vega.open_join() as join:
        by_hand.running.commit(vega.runtime, parent, by_hand.Ending(by_hand.How.FOLLOWS, follows=join.id))
        assert_flat(lambda last: join.add(echo.s().set(after=last)), lambda: echo.apply_async(key="k"))


def test_branches_of_a_keyed_join_after_a_line_outside_it(bare):
    def add(last):
        last = echo.apply_async(after=last)
        with vega.open_join(key=last.id) as join:
            join.add(echo.s().set(after=last))
        return last

    assert_flat(add)


@pytest.mark.parametrize("branch", BRANCHES)
@pytest.mark.parametrize("through", ["its key", "a dependent"])
def test_a_cycle_is_found_when_both_sides_are_long(bare, branch, through):
    with vega.open_join(key="k") as join:
        last = echo.delay()
        outside = echo.apply_async(key="k") if through == "its key" else echo.apply_async(after=join)
        for _ in range(SHORT):
            last, outside = join.add(echo.s().set(after=last)), echo.apply_async(after=outside)
        with pytest.raises(WaitCycle, match=join.id):
            join.add(BRANCHES[branch]([last, outside]))


def test_a_cycle_among_the_branches_of_one_join_is_found(bare):
    with vega.open_join(key="k") as join:
        last = first = join.add(echo.s())
        for _ in range(SHORT):
            last = join.add(echo.s().set(after=last))
        ending = by_hand.Ending(by_hand.How.FOLLOWS, follows=last.id)
        by_hand.running.commit(vega.runtime, by_hand.claim(first), ending)
    assert isinstance(first.get(0, propagate=False), WaitCycle)


def test_a_chain_whose_first_step_waits_for_its_last_fails(bare):
    gate = echo.delay()
    outside = by_hand.claim(echo.delay())
    join = vega.wait_all([echo.si().set(after=outside.id) | echo.s().set(task_id="last")], after=gate)
    by_hand.running.commit(vega.runtime, outside, by_hand.Ending(by_hand.How.FOLLOWS, follows="last"))
    by_hand.succeed(by_hand.claim(gate))
    assert join.snapshot().state == "error"
