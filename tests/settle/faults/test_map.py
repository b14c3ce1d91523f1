"""`map`, and the rules of joins where many alike branches travel together."""

import time

import pytest

from tests.settle.joins.items import ITEMS, ODD, but_odd, item
from tests.support import PATIENCE, path, probe, reaches, task, until, vega
from tests.support.joined import WIDE, child, children, counted, counts, failure_of, plain, states, stopped
from tests.support.stock import add, echo, fail, gated
from vega_celery import current_context

MODULES = ["tests.settle.joins.items"]
CONF = {"accept_content": ["json", "msgpack"], "vega_max_recoveries": 1}


@task(bind=True)
def introduces(self, _):
    return [self.request.id, current_context().id, self.request.headers["tenant"], self.request.parent_id]


@task
def overlaps(number):
    probe.note("overlap", 1)
    time.sleep(0.002)
    probe.note("overlap", -1)
    if number % 10 == 0:
        raise ValueError
    return number


def test_map_takes_any_iterable_a_dict_a_partial_signature_or_a_chain(site):
    assert vega.map(echo, iter([(1, 2), None]), then=echo.s()).get(PATIENCE) == [[1, 2], None]
    assert vega.map(add.s("!"), {"x": "a", "y": "b"}).get(PATIENCE) == {"x": "a!", "y": "b!"}
    assert vega.map(add.s(1) | add.s(10), [1, 2]).get(PATIENCE) == [12, 13]
    assert vega.map(vega.wait_all.s([echo.s(), add.s(1)]), [1, 2]).get(PATIENCE) == [[1, 2], [2, 3]]
    assert vega.map(echo, []).get(PATIENCE) == []


def test_each_item_has_its_own_row_and_runs_once(site):
    join = vega.map(item.s(None, None), (number for number in ITEMS))
    assert (join.get(PATIENCE), sorted(probe.notes("ran"))) == (ITEMS, ITEMS)
    assert [(it.branch, it.data, it.attempt) for it in children(join)] == [(n, n, 1) for n in ITEMS]
    assert path(child(join, 0)) == ["idle", "queued", "running", "success"]


def test_item_sees_the_request_of_a_message_of_its_own(site):
    join = vega.map(introduces, range(WIDE), headers={"tenant": "t"})
    assert join.get(PATIENCE) == [[it.id, it.id, "t", join.id] for it in children(join)]


def test_wide_join_keeps_the_order_and_names_of_mixed_branches(site):
    branches = {f"a{n}": echo.s(n) for n in range(WIDE)} | {"lent": echo.delay(-1), "chain": echo.s(1) | add.s(1)}
    branches |= {f"b{n}": add.s(n, 1) for n in range(WIDE)}
    value = vega.wait_all(branches).get(PATIENCE)
    assert (list(value), list(value.values())) == (list(branches), [*range(WIDE), -1, 2, *range(1, WIDE + 1)])


def test_wide_map_in_a_chain_gets_the_previous_result(site):
    join = vega.wait_one([echo.s(100) | vega.map.s(add, range(WIDE))])
    assert join.get(PATIENCE) == list(range(100, 100 + WIDE))


def test_failures_are_items_like_any_other_under_msgpack(site):
    failures = vega.map(fail, ["no"] * WIDE, tolerate="all", serializer="msgpack").get(PATIENCE)
    assert plain(vega.map(echo, failures, serializer="msgpack").get(PATIENCE)) == ["ValueError('no')"] * WIDE


@pytest.mark.parametrize(("how", "error"), [("fails", "ValueError"), ("is unstorable", "EncodeError")])
def test_item_that_fails_fails_alone(site, how, error):
    join = vega.map(item.s(ODD, how), ITEMS)
    assert [(it.branch, type(it.error).__name__) for it in failure_of(join).failures] == [(ODD, error)]
    assert (counts(join), sorted(probe.notes("ran"))) == ((len(ITEMS) - 1, 1, 0), ITEMS)


@pytest.mark.parametrize(("how", "attempts"), [("retries", [1, 2]), ("delegates", [1])])
def test_item_retries_or_returns_a_handle_alone(site, how, attempts):
    assert vega.map(item.s(ODD, how), ITEMS).get(PATIENCE) == ITEMS
    assert (probe.notes("odd"), len(probe.notes("ran"))) == (attempts, len(ITEMS) - 1 + len(attempts))


def test_slow_item_holds_up_no_other_and_has_its_own_progress_and_signal(site):
    join = vega.map(item.s(ODD, "is slow"), ITEMS, tolerate=1)
    counted(join, len(ITEMS) - 1, 0, 1)
    slow = child(join, ODD)
    assert until(lambda: slow.snapshot().progress).done == 1
    assert slow.cancel() == "requested"
    assert (plain(join.get(PATIENCE)), slow.when_cancelled(PATIENCE)) == (but_odd("<abort>"), "abort")
    assert sorted(probe.notes("ran")) == ITEMS


def test_slow_items_spread_over_all_processes(site):
    join = vega.map(gated, ["slow"] * WIDE)
    probe.noted("slow", 8)
    join.cancel()
    assert {it.reason for it in children(stopped(join))} == {"parent"}
    assert (counts(join), len(probe.notes("slow"))) == ((0, WIDE, 0), 8)


def test_backup_beats_a_straggling_item(site):
    assert vega.map(item.s(ODD, "straggles"), ITEMS, backup_after=0.3).get(PATIENCE) == ITEMS
    assert len(probe.notes("odd")) == 2


def test_item_cancelled_while_it_waits_never_runs(site):
    join = vega.map(item.s(None, None), ITEMS, tolerate=1, after=gated.delay("first"))
    assert child(join, ODD).cancel() == "cancelled"
    probe.release("first")
    assert plain(join.get(PATIENCE)) == but_odd("<abort>")
    assert ODD not in probe.notes("ran")


def test_items_in_an_unserved_queue_are_cleared_or_time_out(site):
    cleared = vega.map(echo, range(WIDE), queue="unserved", tolerate="all")
    assert vega.clear("unserved") == WIDE
    assert plain(cleared.get(PATIENCE)) == ["<queue-clear>"] * WIDE
    late = vega.map(echo, range(WIDE), queue="unserved", tolerate="all", deadline=0)
    assert all(isinstance(it.error, TimeoutError) for it in late.get(PATIENCE))
    assert (set(states(late)), counts(late)) == ({"cancelled"}, (0, WIDE, 0))


def test_expired_items_are_arrivals(site):
    join = vega.map(echo.s().set(expires=0.001), range(WIDE), tolerate="all", countdown=0.05)
    assert plain(join.get(PATIENCE)) == ["<abort>"] * WIDE


def test_wide_wait_n_fires_once_with_n_values(site):
    join = vega.wait_n(100, [echo.s(n) for n in ITEMS], then=echo.s(), cancel_rest=True)
    value = join.get(PATIENCE)
    assert (len(set(value)), value) == (100, sorted(value))
    assert (path(stopped(join)).count("queued"), counts(join)[2]) == (1, 0)


def test_max_parallel_starts_the_next_item_when_one_has_stopped(site):
    join = vega.map(gated.s(None, False), list("abcde"), max_parallel=2, tolerate=2)
    probe.noted("a"), probe.noted("b")
    child(join, 0).cancel(), child(join, 2).cancel()
    assert states(join) == ["cancelling", "running", "cancelled", "idle", "idle"]
    probe.release("a")
    reaches(child(join, 3), "running")
    assert states(join)[4] == "idle"
    probe.release("b", "d", "e")
    assert plain(join.get(PATIENCE)) == ["<abort>", "b", "<abort>", "d", "e"]


@pytest.mark.parametrize("gates", [{}, {"countdown": 0.05}])
def test_max_parallel_bounds_a_wide_map(site, gates):
    join = vega.map(overlaps, range(WIDE), max_parallel=3, tolerate="all", **gates)
    assert plain(join.get(PATIENCE)) == [n if n % 10 else "ValueError()" for n in range(WIDE)]
    changes = probe.notes("overlap")
    assert max(sum(changes[:at]) for at in range(len(changes))) <= 3


def test_cancel_rest_spares_the_items_that_max_parallel_held_back(site):
    join = vega.map(item.s(2, "fails"), range(WIDE), max_parallel=1, cancel_rest=True)
    failure_of(join)
    assert (probe.notes("ran"), counts(join)) == ([0, 1, 2], (2, WIDE - 2, 0))
