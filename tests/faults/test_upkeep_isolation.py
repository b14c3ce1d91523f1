"""One tree that cannot be settled does not stop upkeep for the others."""

from tests.support import PATIENCE
from tests.support.stock import echo
from vega_celery.settle import timers


def poison():
    wake = timers._wake

    def checked(work, row):
        assert row.id != "poisoned"
        wake(work, row)

    timers._wake = checked


def test_a_timer_that_fails_does_not_hold_up_the_others(bare):
    echo.apply_async(task_id="poisoned", countdown=0.01)
    healthy = echo.apply_async(["due"], countdown=0.02)
    worker = bare.start_worker(concurrency=1, prelude=poison)
    assert healthy.get(PATIENCE) == "due"
    worker.logged("Upkeep failed")
