"""A join's error stays small at any depth, and its value has a limit."""

import json
import pickle
from unittest import mock

import pytest

from tests.support import PATIENCE, by_hand, commands, task, vega
from tests.support.joined import child, failure_of
from tests.support.stepping import largest_step
from tests.support.stock import echo, record
from vega_celery import JoinFailed
from vega_celery.settle.joins import merge
from vega_celery.store import outcomes

DEPTH = 400


@task
def page(left, fails):
    if left:
        return vega.wait_all([page.s(left - 1, fails)])
    if fails:
        raise ValueError("no such page")
    return "last"


@task
def reraises(values):
    raise values[0].error


def innermost(error):
    depth = 0
    while isinstance(error, JoinFailed):
        (failure,) = error.failures
        error, depth = failure.error, depth + 1
    return depth, repr(error)


def test_an_error_climbs_a_long_line_of_joins(site):
    with largest_step() as most:
        handle = page.delay(DEPTH, True)
        with pytest.raises(JoinFailed, match="ValueError: no such page") as raised:
            handle.get(5 * PATIENCE)
    assert innermost(raised.value) == (DEPTH, "ValueError('no such page')")
    assert innermost(pickle.loads(pickle.dumps(raised.value))) == innermost(raised.value)
    assert site.sql("SELECT max(length(error)) FROM vega_tasks")[0][0] < 6000
    assert most["events"] < DEPTH / 2
    assert "no such page" in json.dumps(commands.report(site, "show", handle.id))
    assert len(commands.run(site, "tree", handle.id, "--json")) < DEPTH * 12_000
    again = vega.wait_all([handle], reraises.s(), tolerate=1)
    assert innermost(failure_of(again)) == innermost(raised.value)


def test_a_value_climbs_a_long_line_of_joins(site):
    value, depth = page.delay(DEPTH + 200, False).get(5 * PATIENCE), 0
    while isinstance(value, list):
        (value,), depth = value, depth + 1
    assert (depth, value) == (DEPTH + 200, "last")


@pytest.fixture
def limited(bare):
    """A join merges 100 kB, and reading a large value fails the test."""
    by_hand.report_for_duty()
    with mock.patch.object(merge, "MAX_BYTES", 100_000):
        yield


def ends_with(join, *sizes):
    for number, size in enumerate(sizes):
        by_hand.succeed(by_hand.claim(child(join, number)), "x" * size)
    return join


@pytest.mark.parametrize("start", [lambda it: vega.wait_all(it), lambda it: vega.wait_n(3, it)])
def test_values_past_the_limit_fail_the_join_unread(limited, start):
    with mock.patch.object(outcomes, "_RESULT", None):
        join = ends_with(start([echo.s()] * 3), 40_000, 40_000, 40_000)
    assert "come to 120,1" in str(failure_of(join)) and "at most 100,000" in str(failure_of(join))


def test_the_limit_counts_every_page_of_a_wide_join(limited):
    lent = [echo.delay() for _ in range(3)]
    for one in lent:
        by_hand.succeed(by_hand.claim(one), "x" * 20_000)
    with mock.patch.object(merge, "PAGE", 2), mock.patch.object(outcomes, "PAGE", 2):
        assert len(ends_with(vega.wait_all([echo.s(), *lent]), 20_000).get(PATIENCE)) == 4
        assert "at most 100,000" in str(failure_of(ends_with(vega.wait_all([*[echo.s()] * 3, *lent]), *[20_000] * 3)))


def test_the_limit_counts_only_the_values_that_are_used(limited):
    assert ends_with(vega.wait_one([echo.s()] * 3), 90_000, 90_000).get(PATIENCE) == "x" * 90_000
    assert ends_with(vega.wait_all([echo.s()] * 2, merge="none"), 90_000, 90_000).get(PATIENCE) is None
    assert ends_with(vega.wait_all([echo.s()] * 2, echo.si()), 90_000, 90_000).snapshot().state == "queued"


def test_a_compensation_that_cannot_be_given_its_values_fails_and_says_why(limited):
    join = ends_with(vega.wait_all([echo.s()] * 2, compensate=record.s() | echo.s()), 90_000, 90_000)
    assert ["at most 100,000" in str(failure_of(it)) for it in (join, child(join, 2), child(join, 3))] == [True] * 3
