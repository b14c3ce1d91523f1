"""Walks and copies Celery's signatures, in the form of dicts that messages hold."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from celery import Celery, Signature
from kombu.utils.encoding import safe_repr

from vega_celery.lifecycle.drafts import call_id
from vega_celery.runtime import aliases, spellings

PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}
"""By the kind of a compound signature, the `kwargs` that hold the signatures that it is made of."""


def with_fixed_ids(given: Any, run: str, place: str) -> Any:
    """A copy of a signature, or of a list of signatures, in which every step has an id.

    A missing id is made from `run` and the step's place in the canvas, so it is the same at every repeat.
    """
    return _with_ids(given, partial(call_id, run, 0), place)


def successors(canvas: Mapping[str, Any]) -> str | None:
    """The column `successors`, which names the tasks that `continuations.pass_on` starts."""
    chain = canvas.get("chain")
    parts = {"link": canvas.get("link"), "chain": chain[-1] if chain else None, "chord": canvas.get("chord")}
    steps = leaves([_with_ids(given, lambda place: [place], name) for name, given in parts.items()])
    ids = [step["options"]["task_id"] for step in steps]
    return json.dumps(ids, default=str) if ids else None


def _with_ids(given: Any, id_at: Callable[[str], object], place: str) -> Any:
    if not isinstance(given, dict):
        if not given:
            return given
        return [_with_ids(step, id_at, f"{place} {index}") for index, step in enumerate(given)]
    kind = given.get("subtask_type")
    step = {**given, "options": dict(given.get("options") or {})}
    if kind in PARTS:
        parts = {name: _with_ids(given["kwargs"][name], id_at, f"{place} {name}") for name in PARTS[kind]}
        if isinstance(parts.get("header"), list):
            header = {"task": "celery.group", "subtask_type": "group", "kwargs": {"tasks": parts["header"]}}
            parts["header"] = _with_ids(header, id_at, f"{place} header")
        step["kwargs"] = {**given["kwargs"], **parts}
    # The id of a chain or chord is that of its last step.
    if kind not in ("chain", "chord") and step["options"].get("task_id") is None:
        step["options"]["task_id"] = id_at(place)
    return step


def copy_of_structure(given: Any) -> Any:
    """Copies chains, groups and chords, but not the single tasks in them.

    Celery's `clone` will not do, since its copy of a chord shares the list of members.
    """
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
    """A signature, or each signature in a list, followed by all the signatures that it is made of."""
    if not isinstance(given, dict):
        for step in given or ():
            yield from nodes(step)
    else:
        yield given
        part_names = PARTS.get(given.get("subtask_type") or "", ())
        yield from nodes([given["kwargs"][name] for name in part_names])


def leaves(given: Any) -> Iterator[Any]:
    """The signatures of single tasks among `nodes(given)`, in order."""
    return (node for node in nodes(given) if node.get("subtask_type") not in PARTS)


def digest(canvas: dict[str, Any], place: object, respelled: Mapping[str, str] | None = None) -> str:
    """A hash of a call's links, chain and chord. It is the same at every repeat of the call, in any process."""
    respelled = respelled or {}
    steps = [
        [
            name,
            respelled.get(leaf["task"], leaf["task"]),
            (leaf.get("options") or {}).get("task_id") or _argument_reprs(leaf),
        ]
        for name, given in sorted(canvas.items())
        for leaf in leaves(given)
    ]
    return hashlib.sha256(json.dumps([place, steps], default=safe_repr).encode()).hexdigest()[:32]


def former_digests(app: "Celery[Any]", canvas: dict[str, Any], place: object) -> tuple[str, ...]:
    """`digest` in each spelling, since the signatures may have any of a task's names. Empty if none is renamed."""
    names = {leaf["task"]: aliases.spelled_name(app, leaf["task"]) for leaf in leaves(canvas.values())}
    if not any(isinstance(name, spellings.Spelled) for name in names.values()):
        return ()
    found = spellings.combined(lambda *to: digest(canvas, place, dict(zip(names, to, strict=True))), *names.values())
    return tuple(spellings.every(found))


def _argument_reprs(leaf: dict[str, Any]) -> list[str]:
    args = leaf.get("args") or ()
    kwargs = leaf.get("kwargs") or {}
    return [safe_repr(argument) for argument in (*args, *kwargs.items())]
