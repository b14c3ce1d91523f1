"""The rpc:// backend, whose replies are dropped unless the caller has declared its queue at the call."""

import pytest

from tests.adoption.apps import comes_to_rest, in_backend
from tests.support import PATIENCE, task, vega
from tests.support.stock import add, echo, fail


@task
def joins():
    return vega.wait_one([add.s(1, 2)], then=echo.s())


CALLS = {
    "at once": lambda: add.delay(1, 2),
    "countdown": lambda: add.apply_async([1, 2], countdown=0.2),
    "returned handle": lambda: joins.delay(),
}


@pytest.fixture
def replying(on_rabbitmq):
    on_rabbitmq.configure(result_backend="rpc://")
    on_rabbitmq.start_worker(concurrency=1)
    return on_rabbitmq


@pytest.mark.parametrize("how", CALLS)
def test_a_reply_that_came_before_anyone_asked_is_kept(replying, how):
    handle = CALLS[how]()
    comes_to_rest(replying)
    assert in_backend(handle).get(PATIENCE) == 3
    assert handle.get(PATIENCE) == 3


def test_reading_the_handle_first_leaves_the_reply(replying):
    handle = add.delay(1, 2)
    assert handle.get(PATIENCE) == 3
    comes_to_rest(replying)
    assert in_backend(handle).get(PATIENCE) == 3


def test_an_error_is_replied(replying):
    handle = fail.delay("declined")
    comes_to_rest(replying)
    for result in (in_backend(handle), handle):
        with pytest.raises(ValueError, match="declined"):
            result.get(PATIENCE)
