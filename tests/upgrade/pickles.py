"""Values that users can put in a pickle. Both releases run this, so it uses only what the released code has."""

import pickle
from datetime import datetime, timezone

import vega_celery
from tests.support import app, vega
from tests.support.stock import echo
from vega_celery import CancelReason, Counts, Event, Failure, Finding, Handle, Progress, State, Unreadable
from vega_celery.runtime import codec


def dumped():
    cancelled = vega_celery.TaskCancelled("abort", "order-42")
    values = {
        "handle": Handle("order-42", app=app),
        "join": vega.wait_all.s([echo.s(1)], deadline=5),
        "failure": Failure("charge", "order-42", cancelled, CancelReason.ABORT),
        "errors": [cancelled, vega_celery.KeyHeld("order", "order-42"), codec.RemoteError("gone")],
        "event": Event("order-42", "task:queued", State.QUEUED, None, 0, datetime(2030, 1, 1, tzinfo=timezone.utc)),
        "parts": [Counts(3, 1, 1, 1), Progress(1, 2), Unreadable("why"), Finding("order-42", "state", "wrong")],
    }
    return {name: pickle.dumps(value) for name, value in values.items()}


def described(pickles):
    return {name: repr(pickle.loads(pickled)) for name, pickled in pickles.items()}


def error_modules():
    classes = [*(getattr(vega_celery, name) for name in vega_celery.__all__), codec.RemoteError, codec.RemoteTraceback]
    return {it.__name__: it.__module__ for it in classes if isinstance(it, type) and issubclass(it, BaseException)}
