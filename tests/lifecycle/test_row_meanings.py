"""What `wake_at`, `sent_at` and a placeholder's name mean. All three are stored, and the released code reads them."""

from types import SimpleNamespace

import pytest

from vega_celery.lifecycle import sending, timers
from vega_celery.lifecycle.placeholders import Placeholder, replacement_draft
from vega_celery.lifecycle.timers import Timer


@pytest.mark.parametrize(
    ("state", "phase", "timer"),
    [
        ("idle", None, Timer.ADMISSION),
        ("idle", "gated", Timer.ADMISSION),
        ("queued", None, Timer.DUE),
        ("queued", "decided", Timer.DUE),
        ("parked:deps", "gated", Timer.DUE),
        ("parked:deps", "waiting", Timer.DEADLINE),
        ("running", None, Timer.BACKUP),
        ("running", "decided", Timer.BACKUP),
    ],
)
def test_the_state_says_which_timer_a_row_has(state, phase, timer):
    assert timers.of(SimpleNamespace(wake_at=0.0, state=state, phase=phase, parked_on=None)) is timer
    assert timers.of(SimpleNamespace(wake_at=None, state=state, phase=phase)) is None


def test_a_parked_workflows_timer_wakes_it():
    assert timers.of(SimpleNamespace(wake_at=0.0, state="parked:deps", phase=None, parked_on=0)) is Timer.WAKE


def test_the_values_of_sent_at():
    stored = (sending.IN_OUTBOX, sending.PASSED_OVER, sending.EARLIEST_SEND, sending.NEVER_RESEND)
    assert stored == (0, 0.5, 1, 1e300)
    assert [sending.has_left_outbox(value) for value in (None, *stored)] == [False, False, True, True, True]


def test_placeholders_are_known_by_their_stored_names():
    names = ["vega.replacement", "vega.cancelled", "vega.unstarted", "vega.follower", "vega.promise", "vega.decision"]
    assert [Placeholder.named(name) for name in names] == list(Placeholder)
    assert [Placeholder.named(name) for name in ("vega.wait_all", "shop.charge")] == [None, None]


def test_a_replacement_is_stored_open():
    assert replacement_draft(False).columns() == {"name": "vega.replacement", "is_open": True}
    assert replacement_draft(True).columns() == {"name": "vega.replacement", "is_open": True, "named": True}
