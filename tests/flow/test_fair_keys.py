"""The fair keys that have work waiting take turns at a queue's few places."""

from collections import Counter

import pytest
from celery import chain

from tests.flow.floor import HELD, flat, ids, lose, retry, state
from tests.flow.tasks import process, push, serve
from tests.support import by_hand, vega
from tests.support.joined import WIDE, children
from tests.support.stock import echo
from vega_celery import current_context
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.sending import PASSED_OVER
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import workers
from vega_celery.store.unit_of_work import FEW

MODULES = ["tests.flow.tasks"]


def backlog(tenant, size, **options):
    return vega.map(echo, range(size), fair_key=tenant, **options)


def tenants(floor, task_ids):
    return "".join(floor.column("fair_key", task_ids))


def fill_the_places(floor):
    backlog("-", 3)
    assert len(floor.out) == 3


def keys_below(floor, handle):
    nodes = [node.snapshot for node in handle.tree().walk() if node.snapshot.kind == "task"]
    return floor.column("fair_key", nodes)


def test_keys_take_turns_and_each_sends_its_oldest(floor):
    fill_the_places(floor)
    handles = {tenant: [serve.delay(tenant) for _ in range(size)] for tenant, size in {"a": 5, "b": 2, "c": 3}.items()}
    assert set(floor.states(flat(handles.values()))) == {HELD}
    begun = floor.work()[3:]
    assert tenants(floor, begun) == "abcabcacaa"
    assert [it for it in begun if it in ids(handles["a"])] == ids(handles["a"])


def test_a_new_tenant_waits_for_one_round_and_for_no_backlog(floor):
    backlog("a", WIDE), backlog("b", WIDE)
    floor.work(4)
    ahead = len(floor.out) + 2
    new = serve.delay("c")
    assert new.id in floor.work(ahead + 1)


def test_more_keys_than_one_release_reads_each_get_one_turn_in_a_round(floor):
    floor.staff(processes=4)
    names = [f"t{number}" for number in range(FEW + 5)]
    vega.wait_all(serve.s(name) for name in names for _ in range(2))
    assert floor.column("fair_key", floor.work(len(names))) == names


@pytest.mark.parametrize("processes", [1, 4, 20])
def test_a_key_that_is_alone_gets_three_messages_for_each_process(floor, processes):
    floor.staff(processes)
    join = backlog("a", WIDE)
    floor.upkeep()
    assert floor.out == floor.branches(join)[: 3 * processes]


def test_all_keys_together_get_no_more_and_a_claim_frees_a_place(floor):
    floor.staff(2)
    for tenant in "abcd":
        backlog(tenant, 4)
    floor.upkeep()
    assert len(floor.out) == 6
    floor.claim()
    floor.upkeep()
    assert len(floor.out) == 6


def test_only_the_live_workers_of_the_queue_give_places_and_with_none_there_is_one(floor):
    floor.staff(5, queues=["other"], name="elsewhere")
    floor.staff(5, name="gone")
    for name in ("gone", by_hand.WORKER_ID):
        workers.leave(vega.runtime.database, name)
    backlog("a", 20), backlog("b", 20)
    floor.upkeep()
    assert len(floor.out) == 1
    floor.staff(1, name="one")
    floor.staff(2, name="two")
    floor.upkeep()
    assert len(floor.out) == 9


def test_each_queue_has_places_of_its_own(floor):
    floor.staff(queues=["celery", "other"])
    backlog("a", 5), backlog("a", 5, queue="other")
    assert Counter(message.queue for message in floor.messages) == {"celery": 3, "other": 3}


def test_a_task_with_no_fair_key_is_sent_at_once_and_takes_no_place(floor):
    backlog("a", 6)
    plain = [echo.delay(), serve.apply_async(["a"], fair_key=None), echo.apply_async(throttle="5/h")]
    assert floor.out[3:] == ids(plain)
    floor.claim()
    floor.upkeep()
    assert len(floor.out) == 6


def test_a_key_whose_messages_sit_in_a_busy_worker_holds_up_no_other(floor):
    backlog("a", 20)
    for _ in range(3):
        floor.sql("UPDATE vega_tasks SET worker_id = :id WHERE state = 'queued'", id=by_hand.WORKER_ID)
        floor.upkeep()
    assert len(floor.out) == 5
    new = serve.delay("b")
    assert floor.out[5:] == [new.id]


@pytest.mark.parametrize("how", ["cancel", "clear"])
def test_cancelled_tasks_leak_no_place(floor, how):
    join = backlog("a", WIDE)
    join.cancel() if how == "cancel" else vega.clear("celery")
    floor.messages.clear()
    new = [serve.delay("b") for _ in range(4)]
    assert floor.out == ids(new[:3])


def test_a_cancel_hands_its_places_to_the_next_key(floor):
    first, second = backlog("a", 5), backlog("b", 5)
    first.cancel()
    assert floor.out[3] == floor.branches(second)[0]
    floor.upkeep()
    assert floor.out[3:] == floor.branches(second)[:3]


@pytest.mark.parametrize("end", [retry, lose])
def test_a_retry_or_a_recovery_waits_for_its_turn_as_the_oldest_of_its_key(floor, end):
    again = serve.delay("a")
    claimed = floor.claim()
    others = floor.branches(backlog("b", 6))
    younger = serve.delay("a")
    end(claimed)
    assert state(again) == HELD
    assert floor.work()[3:] == [others[3], again.id, others[4], younger.id, others[5]]


def test_a_message_with_no_row_waits_for_its_turn(floor):
    backlog("a", 6)
    rowless = floor.send_task("tasks.serve", "b")
    assert floor.deliver(floor.messages.pop()) == []
    assert floor.column("fair_key", [rowless]) == ["b"]
    assert tenants(floor, floor.work()) == "aaaabaa"


def test_a_workflow_that_wakes_waits_for_its_turn(floor):
    handle = process.apply_async(fair_key="w")
    claimed = floor.claim()
    by_hand.end(claimed, by_hand.stretch(claimed, lambda: current_context().sleep(9000)))
    backlog("a", 6)
    by_hand.reach_timers(handle)
    assert state(handle) == HELD
    assert tenants(floor, floor.work()) == "aaaawaa"


def test_a_task_takes_no_place_until_it_is_due_and_has_its_key(floor):
    waiting = [serve.apply_async(["a"], countdown=9000) for _ in range(3)]
    keyed = [serve.apply_async(["a"], key="tenant a", key_limit=2) for _ in range(4)]
    free = serve.delay("a")
    assert floor.out == ids([*keyed[:2], free])
    by_hand.reach_timers(*waiting)
    assert len(floor.out) == 3
    assert sorted(floor.work()) == sorted(ids([*waiting, *keyed, free]))


def test_a_wide_map_that_waited_for_another_task_takes_turns(floor):
    gate = echo.delay()
    join = backlog("a", WIDE, after=gate)
    floor.work(1)
    assert floor.out == floor.branches(join)[:3]


def test_messages_that_wait_for_a_worker_that_knows_their_task_keep_no_place(floor):
    fill_the_places(floor)
    waiting = serve.delay("a")
    floor.sql("UPDATE vega_tasks SET sent_at = :mark WHERE state = 'queued'", mark=PASSED_OVER)
    floor.upkeep()
    assert floor.out[3:] == [waiting.id]


def test_a_wide_map_with_max_parallel_takes_turns(floor):
    backlog("a", WIDE, max_parallel=4), backlog("b", WIDE, max_parallel=4)
    assert Counter(tenants(floor, floor.work(15)[3:])) == {"a": 6, "b": 6}


def test_a_task_for_an_exchange_whose_queues_are_unknown_takes_turns_too(floor):
    handles = [serve.apply_async(["a"], exchange="elsewhere", routing_key="x") for _ in range(5)]
    floor.queues += ("x",)
    assert floor.out == ids(handles[:3])
    assert floor.work() == ids(handles)


# With throttles.


def test_a_key_whose_throttle_is_used_up_holds_up_no_other(floor):
    throttled = [push.delay("a", "a") for _ in range(6)]
    backlog("b", 6)
    assert Counter(tenants(floor, floor.work())) == {"a": 2, "b": 6}
    assert floor.later().work() == ids(throttled[2:4])


def test_a_tenants_other_work_goes_on_while_one_of_its_throttle_keys_is_used_up(floor):
    fill_the_places(floor)
    eu, us = ([push.delay("a", account) for _ in range(3)] for account in ("eu", "us"))
    free = [serve.delay("a") for _ in range(2)]
    assert floor.work()[3:] == ids([*eu[:2], *us[:2], *free])
    assert sorted(floor.later().work()) == sorted(ids([eu[2], us[2]]))


def test_a_tenant_gets_no_more_turns_for_having_many_throttle_keys(floor):
    fill_the_places(floor)
    vega.wait_all(push.s("a", f"account {number}") for number in range(12))
    backlog("b", 4)
    assert tenants(floor, floor.work(11)[3:]) == "abababab"


def test_tenants_take_turns_at_a_throttle_that_they_share(floor):
    for tenant, size in {"a": 8, "b": 2, "c": 2}.items():
        vega.wait_all(push.s(tenant, "shared") for _ in range(size))
    first, *later = floor.hours(4)
    assert [len(begun) for begun in (first, *later)] == [2] * 4
    order = tenants(floor, flat(later))
    assert sorted(order[:3]) == sorted(order[3:]) == ["a", "b", "c"]


def test_more_tenants_than_a_release_wakes_share_a_throttle_and_none_gets_a_second_turn_first(floor):
    names = [f"t{number}" for number in range(FEW + 8)]
    floor.staff(2)
    vega.wait_all(push.s(name, "shared").set(throttle="16/h") for name in names for _ in range(2))
    begun = [floor.work() + floor.later(5).work()] + [floor.later().work() + floor.later(5).work() for _ in range(2)]
    assert [len(it) for it in begun] == [16] * 3
    assert sorted(floor.column("fair_key", flat(begun))) == sorted(names)


def test_tasks_with_no_fair_key_and_tenants_share_a_throttle_within_its_limit(floor):
    handles = [push.apply_async(["a", "shared"], fair_key=key) for key in ["a", None] * 3]
    begun = floor.hours(3)
    assert [len(it) for it in begun] == [2, 2, 2]
    assert set(floor.states(handles)) == {"success"}


# Inheritance.


def test_a_bodys_calls_inherit_its_key_at_any_depth_unless_they_have_their_own(floor):
    serve.delay("a")
    with by_hand.body_of(floor.claim()):
        inherits, decorated, given = echo.delay(), serve.delay("b"), echo.apply_async(fair_key="c")
        shared = echo.apply_async(key="k", on_conflict="share")
    with by_hand.body_of(floor.claim(inherits)):
        grandchild = echo.delay()
    assert tenants(floor, [inherits, decorated, given, shared, grandchild]) == "abcaa"


def test_a_retry_that_gives_up_its_own_key_inherits_one(floor):
    serve.delay("a")
    with by_hand.body_of(floor.claim()):
        child = serve.delay("b")
    root = serve.delay("c")
    for handle in (child, root):
        claimed = floor.claim(handle)
        by_hand.end(claimed, Ending(How.RETRIES, retry=Draft("", claimed.id, replaces=frozenset(["fair_key"]))))
    assert floor.column("fair_key", [child, root]) == ["a", None]


def test_a_child_inherits_no_throttle(floor):
    push.delay("a", "eu")
    with by_hand.body_of(floor.claim()):
        started = [echo.delay() for _ in range(4)]
    assert floor.work() == ids(started)


@pytest.mark.parametrize("size", [4, WIDE])
def test_the_items_of_a_map_in_a_body_inherit_and_wait_for_their_turns(floor, size):
    serve.delay("a")
    with by_hand.body_of(floor.claim()):
        join = vega.map(echo, range(size))
    items = floor.branches(join)
    assert (tenants(floor, items), floor.out) == ("a" * size, items[:3])


def test_the_parts_of_a_join_inherit_its_key_unless_they_have_their_own(floor):
    parts = [echo.s(), serve.s("b"), echo.s().set(fair_key="c"), vega.map.s(echo, [1]), chain(echo.s(), echo.s())]
    join = vega.wait_all(parts, then=echo.s(), fair_key="a")
    assert Counter(tenants(floor, floor.work())) == {"a": 5, "b": 1, "c": 1}
    assert state(join) == "success"


def test_the_key_of_then_does_not_pass_to_the_branches(floor):
    vega.wait_all([echo.s()], then=echo.s().set(fair_key="a"))
    assert floor.column("fair_key", floor.work()) == [None, "a"]


def test_a_compensation_inherits(floor):
    vega.wait_all([echo.s(), echo.s()], compensate=echo.s(), fair_key="a")
    by_hand.succeed(floor.claim())
    by_hand.fail(floor.claim())
    assert tenants(floor, floor.work()) == "a"


def test_a_workflows_calls_and_undos_inherit(floor):
    def body():
        echo.apply_async(undo=echo.s()).get()
        raise ValueError("it broke")

    handle = process.apply_async(fair_key="a")
    for _ in range(2):
        claimed = floor.claim(handle)
        try:
            by_hand.end(claimed, by_hand.stretch(claimed, body))
        except ValueError:
            by_hand.fail(claimed)
        assert tenants(floor, floor.work(1)) == "a"
        floor.upkeep()
    assert len(children(handle)) == 2


def test_the_tasks_of_a_scope_or_an_open_join_inherit(floor):
    with vega.scope(fair_key="a"):
        direct, own = echo.delay(), serve.delay("b")
        with vega.scope():
            nested = echo.delay()
        with vega.scope(fair_key="c"):
            inner = echo.delay()
    with vega.open_join(fair_key="d") as join:
        join.add(echo.s())
    assert tenants(floor, [direct, own, nested, inner]) == "abac"
    assert sorted(tenants(floor, floor.work())) == list("aabcd")


@pytest.mark.parametrize("size", [4, WIDE])
def test_a_resumed_map_keeps_its_key_and_takes_turns(floor, size):
    join = backlog("a", size)
    join.cancel()
    floor.messages.clear()
    items = floor.branches(join.resume())
    assert (tenants(floor, items), floor.out) == ("a" * size, items[:3])


def test_tasks_with_no_fair_key_take_turns_with_the_tenants_at_a_throttle_that_they_share(floor):
    shared = {"throttle": "1/h", "throttle_key": "shared"}
    keys = {echo.apply_async(fair_key=key, **shared).id: key for key in [None] * 4 + ["a"] * 3 + ["b"] * 3}
    begun = [keys[task_id] for (task_id,) in floor.hours(7)]
    assert Counter(begun[1:]) == {None: 2, "a": 2, "b": 2}


@pytest.mark.parametrize("options", [{}, {"throttle": "3/h"}], ids=str)
def test_a_queue_with_no_worker_holds_up_no_other_behind_the_same_exchange(floor, options):
    floor.route("served", "celery")
    for _ in range(3):
        echo.apply_async(exchange="elsewhere", routing_key="unserved", fair_key="a", **options)
    served = echo.apply_async(exchange="elsewhere", routing_key="served", fair_key="b", **options)
    assert floor.later(5).work() == [served.id]
