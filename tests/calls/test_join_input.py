"""A wrong join or key raises at the call, names the value, and writes nothing."""

import pytest
from celery import group
from kombu.exceptions import EncodeError

from tests.support import app, task, vega
from tests.support.joined import WIDE, children, written
from tests.support.stock import add, echo
from vega_celery import UnknownTask


@task(tracked=False)
def untracked(value=None):
    return value


@task(key="order-{order[id]}")
def keyed(order):
    return order


@task(key="order-{order!r}")
def keyed_by_repr(order):
    return order


def one():
    return [echo.s()]


def define(**options):
    return vega.task(name="defined", **options)(lambda domain: None)


def opened(*additions, **options):
    with vega.open_join(**options) as join:
        for branch, name in additions:
            join.add(branch, name)


WRONG = [
    (lambda: vega.wait_all(one(), tolerate=-1), ValueError, "tolerate.*-1"),
    (lambda: vega.wait_all(one(), tolerate="some"), ValueError, "'some'"),
    (lambda: vega.wait_all(one(), tolerate=0.5), TypeError, "0.5"),
    (lambda: vega.wait_all(one(), tolerate=True), TypeError, "True"),
    (lambda: vega.wait_all(one(), merge="deep"), ValueError, "merge 'deep'"),
    (lambda: vega.wait_all.s(one(), merge="deep"), ValueError, "merge 'deep'"),
    (lambda: vega.wait_all(one(), merge=["flat"]), ValueError, "flat"),
    (lambda: vega.wait_all(one(), deadline=-1), ValueError, "deadline.*-1"),
    (lambda: vega.wait_all(one(), deadline=float("nan")), ValueError, "nan"),
    (lambda: vega.wait_all(one(), backup_after="5"), TypeError, "backup_after.*'5'"),
    (lambda: vega.wait_all(one(), cancel_rest="no"), TypeError, "cancel_rest.*'no'"),
    (lambda: vega.wait_all(one(), max_parallel=2), TypeError, "max_parallel"),
    (lambda: vega.wait_one(one(), tolerate=1), TypeError, "tolerate"),
    (lambda: vega.wait_one([]), ValueError, "only 0"),
    (lambda: vega.wait_n(2, iter(one())), ValueError, "2.*only 1"),
    (lambda: vega.wait_n(0, one()), ValueError, "n must.*0"),
    (lambda: vega.wait_all([vega.wait_n.s(2, one())]), ValueError, "2.*only 1"),
    (lambda: vega.wait_all("abc"), TypeError, "'abc'"),
    (lambda: vega.wait_all(echo.s()), TypeError, "branches must"),
    (lambda: vega.wait_all(None), TypeError, "None"),
    (lambda: vega.wait_all([echo.s(), 7]), TypeError, "7"),
    (lambda: vega.wait_all([echo]), TypeError, r"echo\.s\("),
    (lambda: vega.wait_all([group(one())]), TypeError, "group"),
    (lambda: vega.wait_all({(1, 2): echo.s()}), TypeError, r"\(1, 2\)"),
    (lambda: vega.wait_all([echo.s(), untracked.s()]), TypeError, "untracked"),
    (lambda: vega.wait_all([echo.s() | untracked.s()]), TypeError, "untracked"),
    (lambda: vega.wait_all(one(), then=untracked.s()), TypeError, "then.*untracked"),
    (lambda: vega.wait_all(one(), compensate=untracked.s()), TypeError, "compensate.*untracked"),
    (lambda: vega.wait_all(one(), then=add.s()), TypeError, "other"),
    (lambda: vega.wait_all([echo.s(), app.AsyncResult("ghost")]), UnknownTask, "ghost"),
    (lambda: vega.wait_all(one(), after="ghost"), UnknownTask, "ghost"),
    (lambda: vega.wait_all([echo.s(), echo.s().set(after="ghost")]), UnknownTask, "ghost"),
    (lambda: vega.wait_all([echo.s().set(task_id="twin") | echo.s()] * 2), ValueError, "twin"),
    (lambda: vega.wait_all([echo.s().set(task_id="twin")] * 2), ValueError, "twin"),
    (lambda: vega.wait_all([echo.s().set(task_id="same")], task_id="same"), ValueError, "same"),
    (lambda: vega.map(echo, "abc"), TypeError, "'abc'"),
    (lambda: vega.map(untracked, [1]), TypeError, "untracked"),
    (lambda: vega.map(untracked, []), TypeError, "untracked"),
    (lambda: vega.map(echo.si(), [1]), ValueError, "immutable"),
    (lambda: vega.map(echo, [1], max_parallel=0), ValueError, "max_parallel.*0"),
    (lambda: vega.map(echo, [*range(WIDE), object()]), EncodeError, "echo"),
    (lambda: vega.map(echo, (1 // (WIDE - n) for n in range(WIDE + 1))), ZeroDivisionError, "zero"),
    (lambda: vega.map(echo, range(10**9)), ValueError, "at most 10,000,000"),
    (lambda: opened(tolerate=-1), ValueError, "-1"),
    (lambda: echo.apply_async(key="k", on_conflict="ignore"), ValueError, "'ignore'"),
    (lambda: echo.apply_async(key=7), TypeError, "7"),
    (lambda: echo.apply_async(key=""), ValueError, "''"),
    (lambda: echo.apply_async(key="k", key_limit=0), ValueError, "key_limit.*0"),
    (lambda: echo.apply_async(key="k", key_limit=2, on_conflict="drop"), ValueError, "'drop'"),
    (lambda: echo.apply_async(on_conflict="drop"), ValueError, "need a key"),
    (lambda: vega.wait_all(one(), on_conflict="drop"), ValueError, "need a key"),
    (lambda: keyed.delay({}), ValueError, r"order-\{order\[id\]\}"),
    (lambda: vega.wait_all(one(), then=keyed.s()), ValueError, "not known"),
    (lambda: vega.wait_all(one(), then=keyed_by_repr.s()), ValueError, "not known"),
    (lambda: define(key="sync-{domian}"), ValueError, "'domian'"),
    (lambda: define(key="sync-{domain"), ValueError, "sync-"),
    (lambda: define(key=7), TypeError, "7"),
    (lambda: define(key="k", on_conflict="skip"), ValueError, "'skip'"),
]


def test_wrong_call_raises_and_writes_nothing(bare):
    missed = []
    for call, kind, text in WRONG:
        before = written(bare) if vega.runtime.database.id else 0
        try:
            with pytest.raises(kind, match=text):
                call()
            assert written(bare) == before, "it wrote rows"
        except (Exception, pytest.fail.Exception) as error:
            missed.append(f"line {call.__code__.co_firstlineno}: {error!r:.300}")
    assert not missed, "\n".join(missed)


def test_open_join_refuses_a_repeated_name_or_a_mix(bare):
    with pytest.raises(ValueError, match="'a'"):
        opened((echo.s(), "a"), (echo.s(), "a"))
    with pytest.raises(ValueError, match="name"):
        opened((echo.s(), "a"), (echo.s(), None))


def test_branch_with_the_id_of_an_existing_task_stands_for_that_task(bare):
    existing = echo.apply_async(task_id="charge-42")
    join = vega.wait_all([echo.s().set(task_id="charge-42")], tolerate=1)
    existing.cancel()
    assert (join.snapshot().data[0].task_id, children(join)) == ("charge-42", [])
