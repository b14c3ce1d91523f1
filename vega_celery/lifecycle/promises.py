"""The rows of a promise, and of a decision that waits for its caller's commit."""

import uuid

from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import Draft, new_id
from vega_celery.lifecycle.placeholders import Placeholder

_NAMESPACE = uuid.UUID("0b6c2f5e-7d0a-4a0c-9a55-51f3c1de9d27")


def id_of(name: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, name))


def draft(promise_id: str, name: str | None) -> Draft:
    return Draft(Placeholder.PROMISE.value, promise_id, label=values.from_text(name), cascades=False)


def decision(promise_id: str, name: str | None, value: bytes | None, error: bytes | None) -> Draft:
    """A decision is the value or the error, with an id of its own. Both columns are erased once it is applied."""
    label = values.from_text(name)
    return Draft(Placeholder.DECISION.value, new_id(), label=label, input=value, payload=error, decides=promise_id)
