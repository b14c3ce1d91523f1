"""What flow control costs in statements, and what it leaves in the store."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
from sqlalchemy import event

from tests.flow.floor import FLOW_TABLES, retry
from tests.flow.tasks import hourly, push, serve, thrice
from tests.support import by_hand, vega
from tests.support.joined import WIDE
from tests.support.stock import echo
from vega_celery.store import templates

MODULES = ["tests.flow.tasks"]
NAMES_A_FLOW_TABLE = re.compile("|".join(f"vega_{name}" for name in FLOW_TABLES if name != "pauses"))


@contextmanager
def statements():
    made, engine, script_result = [], vega.runtime.database.engine, templates.script_result

    def before(connection, cursor, statement, *_):
        if "pg_try_advisory" not in statement:  # not needed when two random ids happen to share a stripe
            made.append(statement)

    def shortcut(connection, statement, parameters):
        made.append(statement)
        return script_result(connection, statement, parameters)

    event.listen(engine, "before_cursor_execute", before)
    try:
        with mock.patch.object(templates, "script_result", shortcut):
            yield made
    finally:
        event.remove(engine, "before_cursor_execute", before)


def plain_lives(floor):
    """The statements of tasks that use no flow control, by what is done."""
    made = {}
    with statements() as made["start"]:
        echo.delay()
    with statements() as made["claim"]:
        claimed = floor.claim()
    with statements() as made["retry"]:
        retry(claimed)
    claimed = floor.claim()
    with statements() as made["success"]:
        by_hand.succeed(claimed)
    with statements() as made["cancel"]:
        echo.delay().cancel()
    with statements() as made["join"]:
        vega.wait_all([echo.s(), echo.s()])
    with statements() as made["map"]:
        vega.map(echo, range(WIDE))
    with statements() as made["parcel"]:
        floor.deliver(floor.messages.pop())
    floor.messages.clear()
    return made


def test_plain_tasks_pay_no_statement_for_flow_control_even_beside_tasks_that_use_it(floor):
    plain_lives(floor)  # the first calls store the names of the app's tasks
    alone = plain_lives(floor)
    vega.pause("other")
    vega.wait_all(push.s("a", "eu") for _ in range(9))
    floor.messages.clear()
    beside = plain_lives(floor)
    assert {name: len(made) for name, made in beside.items()} == {name: len(made) for name, made in alone.items()}
    assert [it for made in beside.values() for it in made if NAMES_A_FLOW_TABLE.search(it)] == []
    # The pauses are read by a statement that is made anyway.
    assert [it for made in beside.values() for it in made if re.match(r"SELECT [\w.(), *]* FROM vega_pauses", it)] == []
    if floor.is_postgres:
        assert [len(beside[name]) for name in ("start", "claim", "success", "join")] == [1] * 4


def test_a_throttled_claim_is_one_statement_on_postgres_and_four_more_than_a_plain_one_on_sqlite(floor):
    echo.delay(), thrice.delay()
    with statements() as plain:
        floor.claim()
    with statements() as throttled:
        floor.claim()
    assert len(throttled) == (1 if floor.is_postgres else len(plain) + 4)


SHAPES = {
    "one fair key": lambda size: vega.map(echo, range(size), fair_key="a"),
    "many fair keys": lambda size: vega.wait_all(serve.s(number // 2) for number in range(size)),
    "one throttle": lambda size: vega.map(thrice, range(size)),
    "many tenants of a throttle": lambda size: vega.wait_all(push.s(number // 2, "eu") for number in range(size)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_release_costs_the_same_statements_with_few_waiters_and_with_many(floor, shape):
    costs = []
    for size in (12, 240):
        floor.empty(), floor.messages.clear(), floor.staff()
        SHAPES[shape](size)
        while floor.messages:
            floor.claim()
        floor.later()
        with statements() as made:
            vega.runtime.release("celery")
        costs.append((len(floor.out), len(made)))
    (few_sent, few), (many_sent, many) = costs
    assert few_sent == many_sent > 0
    assert many <= few + 1, costs


def test_keys_whose_throttles_are_used_up_cost_upkeep_one_look(floor):
    vega.wait_all(hourly.s().set(throttle_key=number // 2) for number in range(10))
    assert len(floor.work()) == 5
    floor.later(60).upkeep()
    with statements() as made:
        floor.upkeep()
    assert len(made) == 1


def test_pruning_leaves_nothing_of_keys_that_have_no_waiting_task(floor):
    done = vega.wait_all(push.s(tenant, account) for tenant in "ab" for account in ("eu", "us", "us"))
    cancelled = vega.wait_all([*(push.s("c", "asia") for _ in range(4)), serve.s("d"), hourly.s(), hourly.s()])
    vega.pause("celery")
    paused = echo.delay()
    cancelled.cancel(), paused.cancel()
    vega.unpause("celery")
    floor.hours(3)
    assert floor.states([done, cancelled]) == ["success", "cancelled"]
    vega.prune(0)
    assert floor.leftovers() == {}


def test_pruning_leaves_nothing_of_waiters_in_a_queue_that_no_worker_serves(floor):
    handles = [push.apply_async(["a", "eu"], queue="unserved") for _ in range(4)]
    handles += [hourly.apply_async(queue="unserved") for _ in range(2)]
    assert vega.clear("unserved") == len(handles)
    floor.later()
    vega.prune(0)
    assert floor.leftovers() == {}


def test_pruning_leaves_nothing_of_waiters_that_were_cancelled_in_a_queue_that_stays_paused(floor):
    vega.pause("celery")
    echo.delay(), serve.delay("a"), push.delay("b", "eu")
    assert vega.clear("celery") == 3
    vega.prune(0)
    assert floor.leftovers() == {"pauses": 1}


def test_pruning_forgets_no_claim_that_still_counts_and_no_waiter(floor):
    hourly.delay()
    floor.work()
    waiting, fair = hourly.delay(), [serve.delay("a") for _ in range(4)]
    assert vega.prune(0) == 1
    floor.upkeep()
    assert floor.out == [handle.id for handle in fair[:3]]
    assert floor.hours(2) == [[handle.id for handle in fair], [waiting.id]]
