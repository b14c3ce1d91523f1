"""Walks and copies Celery's signatures, in the form of dicts that messages hold."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from celery import Signature
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle.drafts import call_id

PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}
"""Where a signature keeps those that it is made of."""


def with_fixed_ids(given: Any, run: str, place: str) -> Any:
    """A copy of a signature, or of a list of them, in which every step has an id."""
    if not isinstance(given, dict):
        return given and [with_fixed_ids(step, run, f"{place} {at}") for at, step in enumerate(given)]
    kind, step = given.get("subtask_type"), {**given, "options": dict(given.get("options") or {})}
    if kind in PARTS:
        parts = {name: with_fixed_ids(given["kwargs"][name], run, f"{place} {name}") for name in PARTS[kind]}
        if isinstance(parts.get("header"), list):
            header = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": parts["header"]}}
            parts["header"] = with_fixed_ids(header, run, f"{place} header")
        step["kwargs"] = {**given["kwargs"], **parts}
    # The id of a chain or chord is that of its last step.
    if kind not in ("chain", "chord") and step["options"].get("task_id") is None:
        step["options"]["task_id"] = call_id(run, 0, place)
    return step


def copy_of_structure(given: Any) -> Any:
    """Copies chains, groups and chords, and shares their tasks. Celery's `clone` shares a chord's list of members."""
    if type(given) in (list, tuple):
        return type(given)(map(copy_of_structure, given))
    if not isinstance(given, Signature) or given.subtask_type not in PARTS:
        return given
    parts = {name: copy_of_structure(given.kwargs.get(name)) for name in PARTS[given.subtask_type]}
    copy = dict.__new__(type(given))
    dict.update(copy, given, options=dict(given.options), kwargs={**given.kwargs, **parts})
    vars(copy).update(vars(given))
    return copy


def nodes(given: Any) -> Iterator[Any]:
    """A signature, or each of a list of them, and all that it is made of."""
    if not isinstance(given, dict):
        for step in given or ():
            yield from nodes(step)
    else:
        yield given
        yield from nodes([given["kwargs"][name] for name in PARTS.get(given.get("subtask_type") or "", ())])


def leaves(given: Any) -> Iterator[Any]:
    """The single tasks, in order."""
    return (node for node in nodes(given) if node.get("subtask_type") not in PARTS)


def digest(canvas: dict[str, Any], place: object) -> str:
    """The same for every repeat of one call, whichever process makes it."""
    steps = [
        [name, leaf["task"], (leaf.get("options") or {}).get("task_id") or _arguments(leaf)]
        for name, given in sorted(canvas.items())
        for leaf in leaves(given)
    ]
    return hashlib.sha256(json.dumps([place, steps], default=safe_repr).encode()).hexdigest()[:32]


def _arguments(leaf: Any) -> list[str]:
    return [safe_repr(it) for it in (*(leaf.get("args") or ()), *(leaf.get("kwargs") or {}).items())]
