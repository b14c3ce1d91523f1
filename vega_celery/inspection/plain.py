"""Makes values safe to print: strict JSON whatever a value holds, and text with no control codes."""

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
"""About five nested joins. With no limit, each row of a deep line of failed joins would repeat every failure below."""
_JOINERS = "\u200c\u200d"  # part of how some scripts, and emoji, are spelled


def escaped(raw: str) -> str:
    """Control codes, line breaks and direction overrides become their backslash escapes."""
    if raw.isprintable():
        return raw
    return "".join(char if char.isprintable() or char in _JOINERS else ascii(char)[1:-1] for char in raw)


def plain(value: Any, _inside: tuple[int, ...] = ()) -> Any:
    """The value in JSON's own types. Anything that has no such form becomes text.

    `_inside` has the `id` of each container around the value, to stop at a cycle or at too great a depth.
    """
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
        return {field.name: plain(getattr(value, field.name, None), inside) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else safe_repr(key): plain(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, inside) for item in value]
    return safe_repr(value)


def message_of(error: BaseException) -> str:
    """The error's text, even if its `__str__` raises."""
    try:
        return str(error)
    except Exception:
        return str(safe_repr(error.args))


def beside_snapshot(node: FoldedNode) -> dict[str, Any]:
    """A node's own fields in JSON: `folded`, a workflow's `steps` and `folded_steps`, and what an undo `undoes`."""
    found: dict[str, Any] = {"folded": node.folded}
    if node.snapshot.is_workflow:
        found |= {"steps": plain(node.steps), "folded_steps": node.folded_steps}
    if node.undoes is not None:
        found["undoes"] = plain(node.undoes)
    return found


def tree_json(top: FoldedNode) -> Iterator[str]:
    """The pieces of one JSON object: the snapshot's fields, what `beside_snapshot` gives, and `children`.

    The nesting is written here because `json` recurses, and would fail on a deep tree.
    """
    previous_depth = -1
    for depth, node in top.walk():
        if depth <= previous_depth:
            yield "]}" * (previous_depth - depth + 1) + ", "
        # The object and its list of children stay open until the walk leaves the node.
        yield json.dumps({**plain(node.snapshot), **beside_snapshot(node), "children": []}).removesuffix("]}")
        previous_depth = depth
    yield "]}" * (previous_depth + 1)
