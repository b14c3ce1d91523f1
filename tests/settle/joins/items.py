"""The items of a wide map, one of which is odd."""

import os
import signal

from tests.support import probe, task
from tests.support.stock import echo
from vega_celery import current_context

ITEMS = list(range(300))
ODD = 250  # far enough in to be claimed with its neighbours


def act(self, number, odd, how):
    probe.note("ran", number)
    context = current_context()
    if number != odd:
        return number
    probe.note("odd", context.attempt)
    if how == "fails":
        raise ValueError("odd")
    if how == "retries" and not self.request.retries:
        raise self.retry(countdown=0)
    if how == "dies always" or (how == "dies once" and len(probe.notes("odd")) == 1):
        os.kill(os.getpid(), signal.SIGKILL)
    if how in ("is slow", "is deaf") or (how == "straggles" and len(probe.notes("odd")) == 1):
        context.progress(1, 2)
        probe.hold("odd", heed=how != "is deaf")
    if how == "delegates":
        return echo.delay(number)
    return object() if how == "is unstorable" else number


item = task(act, bind=True, name="item")
once = task(act, bind=True, name="once", max_recoveries=0)


def but_odd(value):
    return [value if number == ODD else number for number in ITEMS]
