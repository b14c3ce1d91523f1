"""Stores a message that Celery composed, and makes the message again from its row.

The arguments go to the column `payload`, the canvas to `canvas`, and the rest to `options`, as JSON. Code for schema
0001 reads `options` as options of `send_task_message`, which lays the stored headers over its own. So that code sends
the same message.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

from celery import Celery
from celery.app.task import X_DEATH_HEADERS  # type: ignore[attr-defined]
from celery.utils.saferepr import saferepr
from kombu import Queue
from kombu.utils import json

from vega_celery.lifecycle.values import LACKS_DECORATOR, UNLOCKED_HEADER
from vega_celery.runtime import codec
from vega_celery.runtime.broker import routing, uncomposed
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.parcels import Parcel

HEADER = "vega"
SENDER = "app"
"""In the `vega` header: the app that published the message."""
CALL_HEADER = "vega_call"
"""On a message that has no row: what tells its call from other calls with the same task id, or `BROADCAST`."""
BROADCAST = "broadcast"
SERIALIZER = "vega_serializer"
"""A property that a worker's main process adds to a request, for its pool."""
CARRIER = "vega.carry"
"""The task that runs a parcel."""
RELAY = "vega.relay"
"""The task that passes the result of a replacement's canvas to its placeholder."""
RELAY_ERROR = "vega.relay_error"
"""The errback that does the same for an error."""
CONTINUATIONS = {"link": "callbacks", "link_error": "errbacks", "chain": "chain", "chord": "chord"}
"""Maps the name of a call's option to the name that the message's body has for it."""
PARCEL_SECONDS = 0.2
"""A branch in a parcel starts at most this long after its claim."""

# Flags in the stored options.
_COMPOSED = "composed"  # rows of schema 0001 lack this flag
_IS_LIST = "args_are_a_list"
_ENDS_CHAIN = "ends_a_chain"
_OWES_EVENT = "owes_sent_event"

# Headers that are not stored while they have these values.
_DEFAULT_HEADERS: dict[str, Any] = {
    "shadow": None,
    "eta": None,
    "expires": None,
    "group": None,
    "group_index": None,
    "parent_id": None,
    "stamped_headers": None,
    "lang": "py",
    "timelimit": [None, None],
    "ignore_result": False,
    "replaced_task_nesting": 0,
    "stamps": {},
}
_NEVER_STORED = ("id", "task", "retries", "compression", "redelivered", HEADER, CALL_HEADER, *X_DEATH_HEADERS)
_STANDARD_HEADERS = frozenset(
    {*_DEFAULT_HEADERS, *_NEVER_STORED, "root_id", "origin", "argsrepr", "kwargsrepr", UNLOCKED_HEADER}
)
_PER_SEND_OPTIONS = ("retry", "retry_policy", "declare")
# Maps a name in the stored canvas to the header that has the same value.
_CANVAS_HEADERS = {
    "group_id": "group",
    "group_index": "group_index",
    "root_id": "root_id",
    "ignore_result": "ignore_result",
}


class VegaHeader(NamedTuple):
    """The `vega` header, which ties a tracked message to its row or parcel."""

    store: str
    stripe: int
    epoch: int
    queue: str
    priority: int
    sent_at: float
    marked: bool = False  # the arguments hold failures as plain dicts
    carries: str = ""  # on a parcel: the name of its branches' task
    join: str = ""  # on a parcel of branches: the id of their join. A backup's parcel has none.
    is_rerun: bool = False  # an earlier run had the same task id
    has_fair_key: bool = False
    has_throttle: bool = False
    lacks_decorator: bool = False

    def as_header(self) -> dict[str, Any]:
        """The fields as a dict, without the optional fields that are not set."""
        return {
            name: value
            for name, value in zip(self._fields, self, strict=True)
            if value or name not in self._field_defaults
        }

    @classmethod
    def of(cls, headers: Any) -> VegaHeader | None:
        """The `vega` header among a message's headers. None if it is missing or malformed."""
        found = headers.get(HEADER) if isinstance(headers, dict) else None
        if not found:
            return None
        try:
            return cls(**{name: found[name] for name in cls._fields if name in found})
        except TypeError:
            return None


@dataclass
class Message:
    """The arguments of kombu's `Producer.publish`."""

    body: tuple[Any, Any, dict[str, Any]]  # args, kwargs, and the embedded canvas
    headers: dict[str, Any]
    options: dict[str, Any]
    owes_event: bool = False  # `task-sent` was not published at the call, since the message might never be sent
    routed_to: Queue | None = None  # the queue that the router chose, at the call

    @property
    def has_expired(self) -> bool:
        return bool(self.headers.get("expires")) and self.options.get("expiration") == 0


def custom_headers(headers: dict[str, Any]) -> dict[str, Any]:
    """The headers that neither Celery nor vega-celery has set."""
    return {name: value for name, value in headers.items() if name not in _STANDARD_HEADERS}


def store(app: Celery[Any], message: Message, stored_arguments: tuple[Any, Any]) -> bytes:
    """The message's headers and options as JSON, for the column `options`.

    What belongs to the row is left out, since a retry, a resume or another branch of a join has its own. The text of
    the arguments may be secret, so it is left out too wherever the stored arguments give that very text.
    """
    task_id = message.headers["id"]
    args, kwargs = stored_arguments
    is_list = isinstance(message.body[0], list)
    defaults = {**_DEFAULT_HEADERS, **reprs(app, list(args) if is_list else tuple(args), kwargs)}
    if not message.headers.get("parent_id"):
        defaults["root_id"] = task_id
    headers = {
        name: value
        for name, value in message.headers.items()
        if name not in _NEVER_STORED and (name not in defaults or value != defaults[name])
    }
    options = {
        name: value for name, value in message.options.items() if value is not None and name not in _PER_SEND_OPTIONS
    }
    if options.get("correlation_id") == task_id:
        del options["correlation_id"]
    if "expires" in headers:
        options.pop("expiration", None)
    flags = {_IS_LIST: is_list, _ENDS_CHAIN: message.body[2].get("chain") == [], _OWES_EVENT: message.owes_event}
    stored = {**options, **routing.describe(app, message.options), "headers": headers, _COMPOSED: 1}
    stored |= {name: 1 for name, is_set in flags.items() if is_set}
    try:
        return json.dumps(stored, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise TypeError(f"the options and headers of {message.headers['task']} cannot be stored: {error}") from None


def load(app: Celery[Any], stored: bytes | None, **row_headers: Any) -> Message:
    """Undoes `store`, and gives a message with an empty body.

    `row_headers` are the headers that come from the row. A stored `parent_id` or `root_id` takes precedence over them.
    """
    options = json.loads(stored or b"{}")
    args: Any = [] if options.pop(_IS_LIST, None) else ()
    embedded: dict[str, Any] = {
        **dict.fromkeys(CONTINUATIONS.values()),
        "chain": [] if options.pop(_ENDS_CHAIN, None) else None,
    }
    owes_event = bool(options.pop(_OWES_EVENT, None))
    if options.pop(_COMPOSED, None):
        headers = options.pop("headers")
        options["declare"] = routing.entities(app, options)
    else:
        headers, options = _from_schema_0001(app, options)
        owes_event = app.conf.task_send_sent_event
    options = {"correlation_id": row_headers.get("id"), **options}
    message = Message((args, {}, embedded), {**_DEFAULT_HEADERS, **row_headers, **headers}, options, owes_event)
    if expires := message.headers["expires"]:
        time_left = routing.moment(app, "expires", expires) - datetime.now(timezone.utc)
        message.options["expiration"] = max(0.0, time_left.total_seconds())
    return message


def route_of(stored: bytes) -> dict[str, Any]:
    """The part of the stored options that must be equal for branches to travel in one parcel."""
    options = json.loads(stored)
    kept = {name: options["headers"].get(name) for name in ("timelimit", "expires", "stamps")}
    return {**options, "headers": kept, _IS_LIST: None}


def sent_event(message: Message, queue: str | None) -> dict[str, Any]:
    """The fields of Celery's `task-sent` event for the message."""
    headers = message.headers
    return {
        "root_id": headers.get("root_id"),
        "parent_id": headers.get("parent_id"),
        "retries": headers.get("retries"),
        "eta": headers.get("eta"),
        "expires": headers.get("expires"),
        "uuid": headers["id"],
        "name": headers["task"],
        "args": headers["argsrepr"],
        "kwargs": headers["kwargsrepr"],
        "queue": queue,
        "exchange": message.options["exchange"],
        "routing_key": message.options.get("routing_key"),
    }


def for_row(app: Celery[Any], store_id: str, stored: StoredMessage, accept: codec.Accept) -> Message:
    """The message to publish for a task's row."""
    payload = stored.payload or b""
    args, kwargs = codec.decode(payload, accept, revive=False)
    message = load(
        app,
        stored.options,
        id=stored.id,
        task=stored.name,
        retries=stored.retries,
        parent_id=stored.parent_id,
        root_id=stored.root_id,
    )
    canvas = load_canvas(stored.id, stored.canvas, accept)
    # A join's row has the join's own canvas, but the stored message of its `then`. So the canvas takes precedence.
    message.headers |= {header: canvas[name] for name, header in _CANVAS_HEADERS.items() if name in canvas}
    if "reply_to" in canvas:
        message.options["reply_to"] = canvas["reply_to"]
    message.headers[HEADER] = VegaHeader(
        store=store_id,
        stripe=stored.stripe,
        epoch=stored.epoch,
        queue=stored.queue or "",
        priority=stored.priority or 0,
        sent_at=stored.sent_at,
        marked=codec.has_marks(payload),
        is_rerun=stored.run is not None,
        has_fair_key=stored.fair_key is not None,
        has_throttle=stored.throttle_key is not None,
        lacks_decorator=bool(message.options.pop(LACKS_DECORATOR, None)),
    ).as_header()
    empty_args, _, embedded = message.body
    embedded |= canvas.get("embedded", {})
    embedded |= {key: canvas[name] for name, key in CONTINUATIONS.items() if name in canvas}
    args = type(empty_args)(args)  # a list or a tuple, as the caller passed them
    message.body = (args, kwargs, embedded)
    message.headers = {**reprs(app, args, kwargs), **message.headers}
    if stored.epoch != 0:
        message.owes_event = False
    return message


def for_parcel(app: Celery[Any], store_id: str, parcel: Parcel) -> Message:
    """The message to publish for a parcel: a call of the carrier task."""
    message = load(app, parcel.options, id=parcel.id, task=CARRIER, retries=0, root_id=parcel.id)
    vega_header = VegaHeader(
        store=store_id,
        stripe=parcel.stripe,
        epoch=0,
        queue=parcel.queue or "",
        priority=parcel.priority or 0,
        sent_at=parcel.sent_at,
        carries=parcel.name,
        join=parcel.task_id if parcel.epoch is None else "",
    )
    message.headers |= {
        "ignore_result": True,
        "shadow": None,
        "group": None,
        "eta": None,
        "argsrepr": parcel.name,
        "kwargsrepr": "{}",
        "timelimit": [limit + PARCEL_SECONDS if limit else limit for limit in message.headers["timelimit"]],
        HEADER: vega_header.as_header(),
    }
    message.owes_event = False
    return message


def canvas_of(message: Message) -> dict[str, Any]:
    """The part of a message that is needed when its task has ended, by the names of a call's options."""
    body = message.body[2]
    return {
        **{name: body.get(key) for name, key in CONTINUATIONS.items()},
        **{name: message.headers.get(header) for name, header in _CANVAS_HEADERS.items()},
        "reply_to": message.options.get("reply_to"),
        "headers": custom_headers(message.headers),
        "embedded": {key: value for key, value in body.items() if key not in CONTINUATIONS.values()},
    }


def load_canvas(task_id: str, stored: bytes | None, accept: codec.Accept) -> dict[str, Any]:
    """Decodes the column `canvas` for the task with this id."""
    canvas: dict[str, Any] = codec.decode(stored, accept) or {}
    if canvas.pop("task_id", None) not in (None, task_id):
        # A resumed run keeps its links and chain, but not its chord, which has counted the earlier run.
        return {name: value for name, value in canvas.items() if name not in ("chord", "group_id", "group_index")}
    return canvas


def _from_schema_0001(app: Celery[Any], call_options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The headers and options for a row of schema 0001, which holds the call's routed options and no message."""
    routed = {**call_options, "queue": routing.queue(app, call_options.get("queue"))}
    _, options = uncomposed.compose(app, task_id="", name="", args=(), kwargs={}, routed=routed)
    del options["correlation_id"]
    left_out = [*_NEVER_STORED, *({"root_id", "parent_id", "argsrepr", "kwargsrepr"} - set(call_options))]
    headers = {name: value for name, value in options.pop("headers").items() if name not in left_out}
    return headers, options


def reprs(app: Celery[Any], args: Any, kwargs: Any) -> dict[str, str]:
    """The headers `argsrepr` and `kwargsrepr`, as Celery makes them."""
    amqp = app.amqp
    kwargsrepr = "{}" if kwargs == {} else saferepr(kwargs, amqp.kwargsrepr_maxsize)
    return {"argsrepr": saferepr(args, amqp.argsrepr_maxsize), "kwargsrepr": kwargsrepr}
