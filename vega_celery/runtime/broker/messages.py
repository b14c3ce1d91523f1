"""A message as Celery composed it: how it is stored, and made again from its row.

The arguments go to `payload`, the canvas to `canvas`, and the rest to `options`, as JSON. Code for schema 0001 reads
that as options of `send_task_message`, which lays the stored headers over its own. So it sends the same message.
"""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any, NamedTuple

from celery.app.task import X_DEATH_HEADERS  # type: ignore[attr-defined]
from celery.utils.saferepr import saferepr
from kombu.utils import json

from vega_celery.runtime import codec
from vega_celery.runtime.broker import routing, uncomposed
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.parcels import Parcel

HEADER = "vega"
SENDER = "app"
"""In the `vega` header: the app that published the message."""
CALL_HEADER = "vega_call"
"""On a message with no row: what tells its call from others with the same id, or `BROADCAST`."""
BROADCAST = "broadcast"
SERIALIZER = "vega_serializer"
"""A property that a worker's main process adds to a request, for its pool."""
CARRIER, RELAY, RELAY_ERROR = "vega.carry", "vega.relay", "vega.relay_error"
CONTINUATIONS = {"link": "callbacks", "link_error": "errbacks", "chain": "chain", "chord": "chord"}
"""By the option of a call, its name in the message."""
PARCEL_SECONDS = 0.2
"""No branch starts later than this after it was claimed."""

_COMPOSED, _IS_LIST, _ENDS_CHAIN, _OWES_EVENT = "composed", "args_are_a_list", "ends_a_chain", "owes_sent_event"
# Headers that are not stored while they have these values.
_BLANK: dict[str, Any] = {
    **dict.fromkeys(("shadow", "eta", "expires", "group", "group_index", "parent_id", "stamped_headers")),
    **{"lang": "py", "timelimit": [None, None], "ignore_result": False, "replaced_task_nesting": 0, "stamps": {}},
}
_NEVER_STORED = ("id", "task", "retries", "compression", "redelivered", HEADER, CALL_HEADER, *X_DEATH_HEADERS)
_CELERYS = frozenset({*_BLANK, *_NEVER_STORED, "root_id", "origin", "argsrepr", "kwargsrepr"})
_OF_ONE_SEND = ("retry", "retry_policy", "declare")
_IN_CANVAS = {"group_id": "group", "group_index": "group_index", "root_id": "root_id", "ignore_result": "ignore_result"}


class VegaHeader(NamedTuple):
    """The `vega` header."""

    store: str
    stripe: int
    epoch: int
    queue: str
    priority: int
    sent_at: float
    marked: bool = False  # its arguments hold failures as plain dicts
    carries: str = ""  # on a parcel, the name of its task
    join: str = ""  # on a parcel of branches; a backup has none
    is_rerun: bool = False  # its id has named an earlier run

    def as_header(self) -> dict[str, Any]:
        return {name: it for name, it in zip(self._fields, self, strict=True) if it or name not in self._field_defaults}

    @classmethod
    def of(cls, headers: Any) -> "VegaHeader | None":
        found = headers.get(HEADER) if isinstance(headers, dict) else None
        try:
            return cls(**{name: found[name] for name in cls._fields if name in found}) if found else None
        except TypeError:
            return None


@dataclass
class Message:
    """The arguments of kombu's `Producer.publish`."""

    body: tuple[Any, Any, dict[str, Any]]
    headers: dict[str, Any]
    options: dict[str, Any]
    owes_event: bool = False  # `task-sent` was not published at the call, since it might never be sent
    routed_to: Any = None  # the queue that the router chose, at the call

    @property
    def has_expired(self) -> bool:
        return bool(self.headers.get("expires")) and self.options.get("expiration") == 0


def custom_headers(headers: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if name not in _CELERYS}


def store(app: Any, message: Message, stored_arguments: tuple[Any, Any]) -> bytes:
    """What belongs to the row is left out, since a retry, a resume or another branch of a join has its own.

    So is the text of the arguments, which may be secret, wherever the stored ones give that very text.
    """
    task_id, (args, kwargs) = message.headers["id"], stored_arguments
    is_list = isinstance(message.body[0], list)
    plain = reprs(app, list(args) if is_list else tuple(args), kwargs)
    blank = {**_BLANK, **plain, **({} if message.headers.get("parent_id") else {"root_id": task_id})}
    headers = {
        name: value
        for name, value in message.headers.items()
        if name not in _NEVER_STORED and (name not in blank or value != blank[name])
    }
    options = {name: it for name, it in message.options.items() if it is not None and name not in _OF_ONE_SEND}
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


def load(app: Any, stored: bytes | None, **own: Any) -> Message:
    """With an empty body. `own` are the row's headers, of which a stored one outranks `parent_id` and `root_id`."""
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
    options = {"correlation_id": own.get("id"), **options}
    message = Message((args, {}, embedded), {**_BLANK, **own, **headers}, options, owes_event)
    if expires := message.headers["expires"]:
        left = routing.moment(app, "expires", expires) - datetime.now(timezone.utc)
        message.options["expiration"] = max(0.0, left.total_seconds())
    return message


def route_of(stored: bytes) -> Any:
    """All but what a parcel can differ in from the branches that it carries."""
    options = json.loads(stored)
    kept = {name: options["headers"].get(name) for name in ("timelimit", "expires", "stamps")}
    return {**options, "headers": kept, _IS_LIST: None}


def sent_event(message: Message, queue: str | None) -> dict[str, Any]:
    headers = message.headers
    return {
        **{name: headers.get(name) for name in ("root_id", "parent_id", "retries", "eta", "expires")},
        **{
            "uuid": headers["id"],
            "name": headers["task"],
            "args": headers["argsrepr"],
            "kwargs": headers["kwargsrepr"],
        },
        **{"queue": queue, "exchange": message.options["exchange"], "routing_key": message.options.get("routing_key")},
    }


def for_row(app: Any, store_id: str, letter: StoredMessage, accept: codec.Accept) -> Message:
    payload = letter.payload or b""
    args, kwargs = codec.decode(payload, accept, revive=False)
    lineage = {"parent_id": letter.parent_id, "root_id": letter.root_id}
    message = load(app, letter.options, id=letter.id, task=letter.name, retries=letter.retries, **lineage)
    canvas = load_canvas(letter.id, letter.canvas, accept)
    # A join's canvas is its own, and its message is that of its `then`.
    message.headers |= {header: canvas[name] for name, header in _IN_CANVAS.items() if name in canvas}
    if "reply_to" in canvas:
        message.options["reply_to"] = canvas["reply_to"]
    route = (letter.queue or "", letter.priority or 0, letter.sent_at)
    marks: dict[str, Any] = {"marked": codec.has_marks(payload), "is_rerun": letter.run is not None}
    message.headers[HEADER] = VegaHeader(store_id, letter.stripe, letter.epoch, *route, **marks).as_header()
    no_args, _, embedded = message.body
    embedded |= canvas.get("embedded", {}) | {
        key: canvas[name] for name, key in CONTINUATIONS.items() if name in canvas
    }
    message.body = (type(no_args)(args), kwargs, embedded)
    message.headers = {**reprs(app, *message.body[:2]), **message.headers}
    message.owes_event &= letter.epoch == 0
    return message


def for_parcel(app: Any, store_id: str, parcel: Parcel) -> Message:
    message = load(app, parcel.options, id=parcel.id, task=CARRIER, retries=0, root_id=parcel.id)
    route = (parcel.queue or "", parcel.priority or 0, parcel.sent_at)
    join_id = parcel.task_id if parcel.epoch is None else ""
    message.headers |= {
        **{"ignore_result": True, "shadow": None, "group": None, "eta": None},
        **{"argsrepr": parcel.name, "kwargsrepr": "{}"},
        "timelimit": [limit and limit + PARCEL_SECONDS for limit in message.headers["timelimit"]],
        HEADER: VegaHeader(store_id, parcel.stripe, 0, *route, carries=parcel.name, join=join_id).as_header(),
    }
    message.owes_event = False
    return message


def canvas_of(message: Message) -> dict[str, Any]:
    """The part of a message that is needed when its task has ended, by the names of a call's options."""
    body = message.body[2]
    return {
        **{name: body.get(key) for name, key in CONTINUATIONS.items()},
        **{name: message.headers.get(header) for name, header in _IN_CANVAS.items()},
        "reply_to": message.options.get("reply_to"),
        "headers": custom_headers(message.headers),
        "embedded": {key: value for key, value in body.items() if key not in CONTINUATIONS.values()},
    }


def load_canvas(task_id: str, stored: bytes | None, accept: codec.Accept) -> dict[str, Any]:
    canvas: dict[str, Any] = codec.decode(stored, accept) or {}
    if canvas.pop("task_id", None) not in (None, task_id):
        # A resumed run keeps its links and chain, but the chord has counted the earlier one.
        return {name: value for name, value in canvas.items() if name not in ("chord", "group_id", "group_index")}
    return canvas


def _from_schema_0001(app: Any, asked: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its rows hold the routed options of the call, and no message."""
    _, options = uncomposed.compose(app, "", "", (), {}, {**asked, "queue": routing.queue(app, asked.get("queue"))})
    del options["correlation_id"]
    left_out = [*_NEVER_STORED, *({"root_id", "parent_id", "argsrepr", "kwargsrepr"} - set(asked))]
    return {name: value for name, value in options.pop("headers").items() if name not in left_out}, options


def reprs(app: Any, args: Any, kwargs: Any) -> dict[str, str]:
    amqp = app.amqp
    kwargsrepr = "{}" if kwargs == {} else saferepr(kwargs, amqp.kwargsrepr_maxsize)
    return {"argsrepr": saferepr(args, amqp.argsrepr_maxsize), "kwargsrepr": kwargsrepr}
