"""Messages made from rows. They are Celery's own format with one more header."""

from datetime import datetime
from typing import Any, NamedTuple

from vega_celery.runtime import codec, routing
from vega_celery.store.outbox import Letter
from vega_celery.store.parcels import Parcel

HEADER = "vega"
CARRIER, RELAY, RELAY_ERROR = "vega.carry", "vega.relay", "vega.relay_error"
CONTINUATIONS = ("link", "link_error", "chain", "chord")
PARCEL_SECONDS = 0.2
"""No branch starts later than this after its parcel was claimed."""

_FOR_CELERY = (
    *(
        "group_id",
        "group_index",
        "expires",
        "reply_to",
        "time_limit",
        "soft_time_limit",
        "root_id",
        "parent_id",
    ),
    *("shadow", "ignore_result", "argsrepr", "kwargsrepr", "origin", "replaced_task_nesting"),
)


class Stamp(NamedTuple):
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

    def as_header(self) -> dict[str, Any]:
        return {name: it for name, it in zip(self._fields, self, strict=True) if it or name not in self._field_defaults}

    @classmethod
    def of(cls, headers: Any) -> "Stamp | None":
        found = headers.get(HEADER) if isinstance(headers, dict) else None
        try:
            return cls(**{name: found[name] for name in cls._fields if name in found}) if found else None
        except TypeError:
            return None


class Message(NamedTuple):
    name: str
    content: Any
    options: dict[str, Any]
    has_expired: bool


def for_letter(app: Any, store_id: str, letter: Letter, accept: codec.Accept) -> Message:
    payload = letter.payload or b""
    args, kwargs = codec.decode(payload, accept, revive=False)
    options = {"parent_id": letter.parent_id, "root_id": letter.root_id, **routing.load(letter.options)}
    canvas = load_canvas(letter.id, letter.canvas, accept)
    options |= {name: value for name, value in canvas.items() if name not in CONTINUATIONS}
    embed = {"callbacks": canvas.get("link"), "errbacks": canvas.get("link_error")}
    embed |= {"chain": canvas.get("chain"), "chord": canvas.get("chord"), "retries": letter.retries}
    route = (letter.queue or "", letter.priority or 0, letter.sent_at)
    stamp = Stamp(store_id, letter.stripe, letter.epoch, *route, marked=codec.has_marks(payload))
    return compose(app, letter.id, letter.name, tuple(args), kwargs, options, stamp, **embed)


def for_parcel(app: Any, store_id: str, parcel: Parcel) -> Message:
    options = routing.load(parcel.options)
    options |= {name: options[name] + PARCEL_SECONDS for name in ("time_limit", "soft_time_limit") if name in options}
    options |= {"ignore_result": True, "shadow": None, "group_id": None, "argsrepr": parcel.name}
    route = (parcel.queue or "", parcel.priority or 0, parcel.sent_at)
    join_id = parcel.task_id if parcel.epoch is None else ""
    stamp = Stamp(store_id, parcel.stripe, 0, *route, carries=parcel.name, join=join_id)
    return compose(app, parcel.id, CARRIER, (), {}, options, stamp)


def load_canvas(task_id: str, stored: bytes | None, accept: codec.Accept) -> dict[str, Any]:
    canvas: dict[str, Any] = codec.decode(stored, accept) or {}
    if canvas.pop("task_id", None) not in (None, task_id):
        # A resumed run keeps its links and chain, but the chord has counted the earlier one.
        return {name: value for name, value in canvas.items() if name not in ("chord", "group_id", "group_index")}
    return canvas


def compose(
    app: Any,
    task_id: str,
    name: str,
    args: Any,
    kwargs: Any,
    options: dict[str, Any],
    stamp: Stamp | None,
    **embed: Any,
) -> Message:
    """Does what `Celery.send_task` does between routing and publishing."""
    own = {option: options.pop(option) for option in _FOR_CELERY if option in options}
    stamped = options.pop("stamped_headers", None) or []
    own |= {header: options.pop(header, None) for header in stamped}
    has_expired = False
    if "expires" in own:
        left = (datetime.fromisoformat(own["expires"]) - app.now()).total_seconds()
        options["expiration"], has_expired = max(0.0, left), left <= 0
    if stamp is not None:
        options["headers"] = {**options.get("headers", {}), HEADER: stamp.as_header()}
    own |= {
        "stamped_headers": stamped or None,
        "create_sent_event": app.conf.task_send_sent_event and name != CARRIER,
    }
    return Message(name, app.amqp.as_task_v2(task_id, name, args, kwargs, **own, **embed), options, has_expired)
