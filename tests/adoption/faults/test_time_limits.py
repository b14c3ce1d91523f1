"""A soft time limit in the middle of a call, and times in the hour that repeats when clocks go back."""

import json
import threading
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import count, takewhile
from unittest import mock

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Producer

from tests.adoption.variants import shared_site
from tests.support import PATIENCE, app, faults, reaches, task, vega
from tests.support.stock import echo

HOUR = timedelta(hours=1)


class FallsBack(tzinfo):
    """An hour ahead of UTC until `change`, and then UTC."""

    def __init__(self, change):
        self.change = change.replace(tzinfo=None)

    def __getinitargs__(self):
        return (self.change,)

    def utcoffset(self, moment):
        summer_ends = self.change if moment.fold else self.change + HOUR
        return HOUR if moment.replace(tzinfo=None) < summer_ends else timedelta()

    dst = utcoffset

    def tzname(self, moment):
        return "made up"

    def fromutc(self, moment):
        since = moment.replace(tzinfo=None) - self.change
        return moment + HOUR if since < timedelta() else moment.replace(fold=int(since < HOUR))


CONF = {"vega_lease_seconds": 2}


def just_after_the_change(site, stack):
    site.configure(timezone=FallsBack(datetime.now(timezone.utc) - timedelta(minutes=1)))
    site.start_worker(concurrency=2)


_shared_site = shared_site(just_after_the_change)


STEPS = {"serialisation": (json.JSONEncoder, "encode"), "publish": (Producer, "publish")}
CALLS = {
    "delay": lambda: echo.delay(1),
    "join": lambda: vega.wait_all([echo.s(1), echo.s(2)]),
    "wide map": lambda: vega.map(echo, range(faults.WIDE), merge="none"),
}


def outcome_when_struck(call, step, passes):
    """The limit strikes once, when this thread has got through the step that many times."""
    original, body_thread, seen = getattr(*step), threading.current_thread(), count()

    def strike(*args, **kwargs):
        if threading.current_thread() is body_thread and next(seen) == passes:
            raise SoftTimeLimitExceeded
        return original(*args, **kwargs)

    try:
        with mock.patch.object(*step, strike):
            call()
    except Exception as error:
        return type(error).__name__
    return "swallowed" if next(seen) > passes else None


@task
def calls(call, step):
    outcomes = (outcome_when_struck(CALLS[call], STEPS[step], passes) for passes in range(12))
    return list(takewhile(bool, outcomes))


@task(bind=True)
def times(self):
    return self.request.eta, self.request.expires


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("call", CALLS)
def test_a_soft_time_limit_inside_a_call_reaches_the_body_and_fails_no_child(site, call, step):
    handle = calls.delay(call, step)
    outcomes = handle.get(PATIENCE)
    assert set(outcomes) == {"SoftTimeLimitExceeded"}, outcomes
    for node in handle.tree().children:
        reaches(vega.handle(node.snapshot.id), "success")


def utc_now():
    return datetime.now(timezone.utc)


SOON = timedelta(seconds=300)


def test_the_app_is_in_the_repeated_hour(site):
    assert app.now().fold == 1
    assert (app.now() + SOON).timestamp() < app.now().timestamp()


@pytest.mark.parametrize("options", [{}, {"countdown": 0.05}], ids=["at once", "countdown"])
def test_expires_in_the_repeated_hour_counts_real_seconds(site, options):
    before = utc_now()
    _, expires = times.apply_async(expires=300, **options).get(PATIENCE)
    assert before + SOON <= datetime.fromisoformat(expires) <= utc_now() + SOON


def test_expires_in_the_repeated_hour_holds_for_a_join_and_behind_a_dependency(site):
    join = vega.map(echo, range(faults.WIDE), then=echo.si("then"), expires=300)
    assert echo.apply_async([1], after=join, expires=300).get(PATIENCE) == 1


@pytest.mark.parametrize("option", ["countdown", "eta"])
def test_a_delay_in_the_repeated_hour_counts_real_seconds(site, option):
    value = 300 if option == "countdown" else (utc_now() + SOON).astimezone(app.timezone)
    snapshot = echo.apply_async(**{option: value}).snapshot()
    assert snapshot.state == "queued"
    assert SOON / 2 < snapshot.due_at - snapshot.created_at < SOON * 2
