"""A message that came with no row, which is tracked from its receipt. Its sender composed it, so no signal fires."""

import hashlib
from dataclasses import dataclass
from typing import Any

from vega_celery.calls.drafting import Drafter
from vega_celery.lifecycle.drafts import ANSWERED_AT_THE_CALL, RERUNS, Draft, Policy
from vega_celery.runtime.broker.messages import CALL_HEADER, CONTINUATIONS, SERIALIZER, Message
from vega_celery.runtime.core import Runtime
from vega_celery.settle import attempts, starting
from vega_celery.settle.step import drain
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.unit_of_work import UnitOfWork

# What a worker adds to the headers to make a request of them.
_OF_THE_DELIVERY = (
    *("args", "kwargs", "properties", "delivery_info", "reply_to", "correlation_id", "hostname", "is_eager"),
    *("loglevel", "logfile", *CONTINUATIONS.values()),
)


@dataclass
class Adopted:
    draft: Draft
    origin: starting.Origin
    obstacle: Exception | None  # why it has no key, and so must not run

    def claim(self, work: UnitOfWork, by: Claimant) -> Claim | None:
        row = work.row(starting.start(work, self.draft, self.origin))
        drain(work)
        return attempts.claim(work, row.id, row.epoch if row.is_new else 0, by)


def adopt(runtime: Runtime, task: Any, request: dict[str, Any], delivery: str) -> Adopted:
    message, obstacle = _message(runtime.app, task, request), None
    given = {"task_id": request["id"], **{name: request.get(name) for name in ("argsrepr", "kwargsrepr")}}
    try:
        draft = Drafter(runtime, task, given).draft(message, message.body[:2], limited=False)
    except Exception as error:
        obstacle = error
        draft = Drafter(runtime, task, {**given, "key": None}).draft(message, message.body[:2], limited=False)
    draft.has_given_id, draft.due_at = True, None  # Celery has waited for its time
    draft.call = RERUNS + _name_of_call(request, draft, delivery) if task.vega_options.by_name else draft.sequel
    if draft.key_policy in ANSWERED_AT_THE_CALL:
        draft.key_policy = Policy.DROP.value  # nobody is there to take the holder's handle, or the error
    return Adopted(draft, starting.Origin(may_repeat=bool(request["delivery_info"].get("redelivered"))), obstacle)


def _message(app: Any, task: Any, request: dict[str, Any]) -> Message:
    delivery = request["delivery_info"]
    exchange = delivery.get("exchange") or ""
    routing_key = delivery.get("routing_key") or ("" if exchange else app.conf.task_default_queue)
    options = {
        **{"exchange": exchange, "routing_key": routing_key, "priority": delivery.get("priority")},
        **{name: request.get(name) for name in ("reply_to", "correlation_id", "compression")},
        "serializer": request["properties"].get(SERIALIZER) or task.serializer,
        "delivery_mode": request["properties"].get("delivery_mode"),
        "declare": [app.amqp.queues[routing_key]] if not exchange and routing_key in app.amqp.queues else [],
    }
    headers = {name: value for name, value in request.items() if name not in _OF_THE_DELIVERY}
    embedded = {key: request.get(key) for key in CONTINUATIONS.values()}
    return Message((request["args"], request["kwargs"], embedded), headers, options)


def _name_of_call(request: dict[str, Any], draft: Draft, delivery: str) -> str:
    """A sender with no Vega does not name its calls. Each delivery is then a call, unless the broker repeats it."""
    if named := request.get(CALL_HEADER):
        return str(named)[:64]
    sent = repr([request.get(name) for name in ("origin", "reply_to", "eta", "retries", "parent_id")]).encode()
    return f"{hashlib.sha256(sent + (draft.payload or b'')).hexdigest()[:32]}/{delivery}"
