"""Adopts a message that came with no row: makes its draft, so that the task is tracked from its receipt.

The sender has already composed the message, so no publish signal fires here.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kombu.serialization import registry  # type: ignore[attr-defined]

from vega_celery.calls import flow
from vega_celery.calls.drafting import Drafter
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import ANSWERED_AT_THE_CALL, RERUNS, Draft, Policy
from vega_celery.runtime.broker import routing
from vega_celery.runtime.broker.messages import CALL_HEADER, CONTINUATIONS, SERIALIZER, Message
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.tracked import TaskOptions
from vega_celery.settle import attempts, starting
from vega_celery.settle.flow import holding
from vega_celery.settle.step import drain
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.unit_of_work import UnitOfWork

if TYPE_CHECKING:
    import kombu
    from celery import Celery

    from vega_celery.runtime.tracked import Tracked

# The keys that a worker adds to a message's headers in order to make a request.
_ADDED_BY_THE_WORKER = (
    "args",
    "kwargs",
    "properties",
    "delivery_info",
    "reply_to",
    "correlation_id",
    "hostname",
    "is_eager",
    "loglevel",
    "logfile",
    *CONTINUATIONS.values(),
)


@dataclass
class Adopted:
    draft: Draft
    origin: starting.Origin
    obstacle: Exception | None  # why one of the task's keys could not be made; the task must then not run

    def claim(self, work: UnitOfWork, by: Claimant) -> Claim | None:
        """Writes the row and claims it, in one transaction."""
        row = work.row(starting.start(work, self.draft, self.origin))
        drain(work)
        only_fails = self.obstacle is not None
        if not only_fails:
            holding.screen(work)  # the message has waited in no line yet
        return attempts.claim(work, row.id, row.epoch if row.is_new else 0, by, only_fails)


def adopt(runtime: Runtime, task: Tracked, request: dict[str, Any], delivery: str) -> Adopted:
    """Makes the draft, and writes nothing. `delivery` is the token of this delivery of the message."""
    message = _rebuild_message(runtime.app, task, request)
    obstacle = None
    given = {"task_id": request["id"], "argsrepr": request.get("argsrepr"), "kwargsrepr": request.get("kwargsrepr")}
    try:
        draft = Drafter(runtime, task, given).draft(message, message.body[:2], enforce_size_limit=False)
    except Exception as error:
        obstacle = error
        keyless = Drafter(runtime, task, {**given, "key": None, **flow.NONE})
        draft = keyless.draft(message, message.body[:2], enforce_size_limit=False)
    draft.has_given_id = True
    draft.due_at = None  # Celery has already waited for the message's ETA
    if task.vega_options.by_name:
        draft.call = RERUNS + _name_of_call(request, draft, delivery)
    else:
        draft.call = draft.sequel
    if draft.key_policy in ANSWERED_AT_THE_CALL:
        draft.key_policy = Policy.DROP.value  # no caller is there to receive the holder's handle, or the error
    origin = starting.Origin(may_repeat=bool(request["delivery_info"].get("redelivered")))
    return Adopted(draft, origin, obstacle)


def adopt_unknown(runtime: Runtime, received: kombu.Message) -> None:
    """Writes and sends a task that this worker lacks. The worker that runs it adds the decorator's options."""
    args, kwargs, embedded = received.decode()
    properties: dict[str, Any] = received.properties
    request = {
        **received.headers,
        **(embedded or {}),
        **{name: properties.get(name) for name in ("reply_to", "correlation_id")},
        "args": args,
        "kwargs": kwargs,
        "delivery_info": {**received.delivery_info, "priority": properties.get("priority")},
        "properties": {**properties, SERIALIZER: registry.type_to_name.get(received.content_type)},
    }
    members = {"name": request["task"], "vega_options": TaskOptions(max_recoveries=0)}
    stand_in = type("Unknown", (runtime.app.Task,), members)()
    adopted = adopt(runtime, stand_in, request, delivery="")
    adopted.draft.options = values.with_decorator_flag(adopted.draft.options, is_lacking=True)
    if request.get("eta"):
        adopted.draft.due_at = routing.moment(runtime.app, "eta", request["eta"]).timestamp()

    def start(work: UnitOfWork) -> None:
        before = work.find(request.get("parent_id"))  # a link or a step has the parent of the task before it
        starting.start(work, adopted.draft, replace(adopted.origin, parent_id=before.parent_id if before else None))

    runtime.apply(start)


def _rebuild_message(app: Celery[Any], task: Tracked, request: dict[str, Any]) -> Message:
    delivery = request["delivery_info"]
    exchange = delivery.get("exchange") or ""
    routing_key = delivery.get("routing_key") or ("" if exchange else app.conf.task_default_queue)
    options = {
        "exchange": exchange,
        "routing_key": routing_key,
        "priority": delivery.get("priority"),
        "reply_to": request.get("reply_to"),
        "correlation_id": request.get("correlation_id"),
        "compression": request.get("compression"),
        "serializer": request["properties"].get(SERIALIZER) or task.serializer,
        "delivery_mode": request["properties"].get("delivery_mode"),
        "declare": [app.amqp.queues[routing_key]] if not exchange and routing_key in app.amqp.queues else [],
    }
    headers = {name: value for name, value in request.items() if name not in _ADDED_BY_THE_WORKER}
    embedded = {key: request.get(key) for key in CONTINUATIONS.values()}
    return Message((request["args"], request["kwargs"], embedded), headers, options)


def _name_of_call(request: dict[str, Any], draft: Draft, delivery: str) -> str:
    """The name that tells a new call from a repeat of the same call.

    A sender with no Vega does not name its calls. Each delivery is then a new call, unless the broker repeats it.
    """
    if named := request.get(CALL_HEADER):
        return str(named)[:64]
    sent = repr([request.get(name) for name in ("origin", "reply_to", "eta", "retries", "parent_id")]).encode()
    return f"{hashlib.sha256(sent + (draft.payload or b'')).hexdigest()[:32]}/{delivery}"
