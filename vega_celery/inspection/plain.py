"""Snapshots, events and trees as strict JSON, whatever their values hold."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from kombu.utils.encoding import safe_repr

from vega_celery.inspection.folding import FoldedNode
from vega_celery.lifecycle.errors import JoinFailed
from vega_celery.lifecycle.snapshots import Unreadable

_DEEPEST = 200
_DEEPEST_FAILURES = 16
"""About five joins. Each row of a deep line would else repeat all those below it."""
_JOINERS = "\u200c\u200d"  # part of how some scripts, and emoji, are spelled


def escaped(raw: str) -> str:
    """Control codes, line breaks and direction overrides become their backslash escapes."""
    if raw.isprintable():
        return raw
    return "".join(it if it.isprintable() or it in _JOINERS else ascii(it)[1:-1] for it in raw)


def plain(value: Any, _inside: tuple[int, ...] = ()) -> Any:
    """The value in JSON's own types. What has no such form becomes text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Unreadable):
        return {"unreadable": value.why}
    if id(value) in _inside or len(_inside) > _DEEPEST:
        return "..."
    inside = (*_inside, id(value))
    if isinstance(value, BaseException):
        failures = {}
        if isinstance(value, JoinFailed):
            failures["failures"] = plain(value.failures, inside) if len(inside) < _DEEPEST_FAILURES else "..."
        return {"type": type(value).__qualname__, "message": message_of(value), **failures}
    if is_dataclass(value) and not isinstance(value, type):
        return {it.name: plain(getattr(value, it.name, None), inside) for it in fields(value)}
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else safe_repr(key): plain(it, inside) for key, it in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, inside) for item in value]
    return safe_repr(value)


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return str(safe_repr(error.args))


def tree_json(top: FoldedNode) -> Iterator[str]:
    """The pieces of one JSON object: the snapshot's fields, `folded` and `children`. `json` would recurse."""
    above = -1
    for depth, node in top.walk():
        if depth <= above:
            yield "]}" * (above - depth + 1) + ", "
        yield json.dumps({**plain(node.snapshot), "folded": node.folded, "children": []}).removesuffix("]}")
        above = depth
    yield "]}" * (above + 1)
