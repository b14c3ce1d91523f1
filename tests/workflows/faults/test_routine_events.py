"""What happens to any worker now and then fails no healthy run."""

import os
import signal

from tests.support import probe
from tests.support.current import vega, workflow
from tests.support.waits import PATIENCE
from tests.workflows.bodies import do, effects, parked
from vega_celery import current_context


@workflow
def is_told_to_exit():
    ctx = current_context()
    with vega.scope():
        try:
            probe.note("stretches")
            if len(probe.notes("stretches")) == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                probe.hold("never")
            ctx.step(do, "work")
        finally:
            ctx.step(do, "tidy")


def test_nothing_is_recorded_while_the_process_exits(site):
    is_told_to_exit.delay().get(PATIENCE)
    assert effects() == ["work", "tidy"]


@workflow
def waits_for(name):
    return vega.promise(name).get()


def test_a_late_copy_of_its_first_message_that_has_expired_does_not_end_it(site):
    handle = waits_for.apply_async(["expired"], queue="aside", expires=3600)
    (message,) = site.take_messages("aside")
    site.deliver(message)
    parked(handle)
    site.deliver(message, headers={**message.headers, "expires": "2000-01-01T00:00:00+00:00"})
    site.workers[0].logged(f"Discarding revoked task: {waits_for.name}[{handle.id}]")
    vega.promise("expired").resolve(1)
    site.deliver(*site.take_messages("aside"))
    assert handle.get(PATIENCE) == 1
