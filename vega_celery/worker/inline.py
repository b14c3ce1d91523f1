"""Plays broker and worker in the caller's process. Claims and settles are those of a real worker."""

import socket
from collections.abc import Sequence
from typing import Any

from celery.app.trace import build_tracer
from celery.exceptions import NotRegistered
from celery.result import denied_join_result

from vega_celery.lifecycle.drafts import new_id
from vega_celery.runtime import ambient, codec, messages, reporter
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, timers
from vega_celery.store import outbox, rehearsal
from vega_celery.store.claims import Claimant
from vega_celery.store.outbox import Letter
from vega_celery.worker import claiming


def drain(runtimes: Sequence[Runtime], since: int = 0, skips_countdowns: bool = False) -> int:
    """Runs all that is due, oldest first, among the rows from number `since` on. Returns how many bodies ran."""
    first, ran = runtimes[0], 0
    database = first.database
    with ambient.outside_any_task(None):
        while True:
            if due := rehearsal.timers(database, since, skips_countdowns):
                first.apply(lambda work, ids=due: timers.wake(work, ids, early=True))  # type: ignore[misc]
            elif owed := rehearsal.next_report(database, since):
                reporter.report(_serving(runtimes, owed.name), outbox.take_these_reports(database, [owed.id]))
            elif letters := outbox.take_unsent(database, rehearsal.next_unsent(database, since)):
                _run(_serving(runtimes, letters[0].name), letters[0])
                ran += 1
            else:
                return ran


def _serving(runtimes: Sequence[Runtime], name: str) -> Runtime:
    return next((it for it in runtimes if hasattr(it.app.tasks.get(name), "vega_options")), runtimes[0])


def _run(runtime: Runtime, letter: Letter) -> None:
    app, task = runtime.app, runtime.app.tasks.get(letter.name)
    try:
        if not hasattr(task, "vega_options"):
            raise NotRegistered(letter.name)
        message = messages.for_letter(app, runtime.database.id, letter, runtime.accept)
    except Exception as error:
        stored = codec.encode_error(error, "json")
        runtime.apply(lambda work: cancelling.drop(work, letter.id, letter.epoch, stored))
        return
    if message.has_expired:
        runtime.apply(lambda work: cancelling.drop(work, letter.id, letter.epoch, None))
        return
    args, kwargs, embedded = message.content.body
    hostname = socket.gethostname()
    request: dict[str, Any] = {**message.content.headers, **message.options["headers"], **embedded}
    request |= {"hostname": hostname, "delivery_info": {"is_eager": True, "exchange": "", "routing_key": letter.queue}}
    request["properties"] = {
        claiming.CLAIMANT: Claimant(new_id(), "inline", hostname),
        claiming.SERIALIZER: message.options.get("serializer"),
    }
    with denied_join_result():
        claiming.Tracer(task, build_tracer(task.name, task, eager=True, app=app))(letter.id, args, kwargs, request)
