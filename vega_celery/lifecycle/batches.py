"""A join's branches, cut into batches that a step each can write. All but the first are held in their stored form."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from vega_celery.lifecycle.drafts import ANSWERED_AT_THE_CALL, Borrowed, Branch, Draft, Entry, Policy, Series

WEIGHT = 2000
"""Of one batch."""
_OF_A_RIDER, _OF_A_PLAIN_TASK, _OF_ANY_OTHER, _BYTES_PER_UNIT = 2, 4, 40, 4096
_DEFAULTS = vars(Draft(name=""))


class Shelf(Protocol):
    def append(self, batch: bytes, /) -> None: ...
    def __iter__(self) -> Iterator[bytes]: ...
    def __len__(self) -> int: ...


@dataclass
class Needs:
    """What the later batches ask of the store, so that a call is refused before any branch has begun."""

    dependencies: list[str] = field(default_factory=list)
    lenders: list[str] = field(default_factory=list)
    given_ids: list[str] = field(default_factory=list)  # of branches, which borrow a task that has one
    unused_ids: list[str] = field(default_factory=list)
    free_keys: list[list[str]] = field(default_factory=list)  # under `raise`: each key, and its branch's given id
    has_answers: bool = False  # a branch is under `share` or `raise`
    is_refused: bool = False  # such a branch cannot start at the call


@dataclass
class Batches:
    first: list[Entry]
    later: Shelf
    needs: Needs

    @classmethod
    def of(cls, entries: Iterable[Entry], shelf: Shelf) -> "Batches":
        batches, given = cls([], shelf, Needs()), set[str]()
        for number, batch in enumerate(_cut(entries)):
            for entry in batch:
                _note(entry, batches.needs, given, is_nested=False)
            if number:
                shelf.append(dump(batch))
            else:
                batches.first = batch
        return batches

    def __iter__(self) -> Iterator[Entry]:
        yield from self.first
        for batch in self.later:
            yield from load(batch)


def dump(batch: list[Entry]) -> bytes:
    return zlib.compress(json.dumps(batch, default=_as_json, separators=(",", ":")).encode(), 1)


def load(stored: bytes) -> list[Entry]:
    batch: list[Entry] = json.loads(zlib.decompress(stored), object_hook=_from_json)
    return batch


_STORED_NAMES = {
    Draft: "Draft",
    Branch: "Lane",
    Borrowed: "Borrowed",
    Series: "Run",
    Batches: "Batches",
    Needs: "Needs",
}
_KINDS: dict[str, Any] = {name: kind for kind, name in _STORED_NAMES.items()}


def _as_json(value: Any) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {"": base64.b64encode(value).decode()}
    defaults = _DEFAULTS if isinstance(value, Draft) else {}
    fields = {name: it for name, it in vars(value).items() if name not in defaults or it != defaults[name]}
    return {"is": _STORED_NAMES[type(value)], **fields}


def _from_json(stored: dict[str, Any]) -> Any:
    if "" in stored:
        return base64.b64decode(stored[""])
    kind = _KINDS[stored["is"]]
    return kind(**{name: value for name, value in stored.items() if name in kind.__dataclass_fields__})


def _cut(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    room = WEIGHT
    for entry in (piece for whole in entries for piece in _pieces(whole)):
        weight = _weight(entry)
        if batch and weight > room:
            yield batch
            batch, room = [], WEIGHT
        batch.append(entry)
        room -= weight
    yield batch


def _pieces(entry: Entry) -> Iterator[Entry]:
    if not isinstance(entry, Series):
        yield entry
        return
    size = max(1, WEIGHT // _OF_A_RIDER)
    for at in range(0, len(entry.payloads), size):
        cut = {name: it[at : at + size] for name, it in vars(entry).items() if isinstance(it, list)}
        yield replace(entry, **cut)  # type: ignore[arg-type]


def _weight(entry: Entry) -> int:
    if isinstance(entry, Series):
        return len(entry.payloads) * _OF_A_RIDER + sum(map(len, entry.payloads)) // _BYTES_PER_UNIT
    if isinstance(entry, Borrowed):
        return _OF_ANY_OTHER
    is_plain = len(entry.steps) == 1 and entry.steps[0].starts_at_once and not _given_id(entry.steps[0])
    weight = 0
    for step in entry.steps:
        below = step.branches.first if isinstance(step.branches, Batches) else step.branches
        weight += (_OF_A_PLAIN_TASK if is_plain else _OF_ANY_OTHER) + sum(map(_weight, below))
        weight += len(step.payload or b"") // _BYTES_PER_UNIT
    return weight


def _given_id(step: Draft) -> str | None:
    return None if step.has_new_id else step.id


def _note(entry: Entry, needs: Needs, given: set[str], is_nested: bool) -> None:
    if isinstance(entry, Borrowed):
        needs.lenders += [] if entry.task_id in given or is_nested else [entry.task_id]
        needs.dependencies += [] if entry.task_id in given or not is_nested else [entry.task_id]
    if not isinstance(entry, Branch):
        return
    first = entry.steps[0]
    if first.key_policy in ANSWERED_AT_THE_CALL:
        needs.has_answers = True
        needs.is_refused |= is_nested or len(entry.steps) > 1
    if first.key_policy == Policy.RAISE:
        needs.free_keys.append([first.key or "", _given_id(first) or ""])
    for step in entry.steps:
        _note_step(step, needs, given, may_exist=step is entry.steps[-1])


def _note_step(step: Draft, needs: Needs, given: set[str], may_exist: bool) -> None:
    needs.dependencies += [task_id for task_id in step.after if task_id not in given]
    if task_id := _given_id(step):
        if task_id in given:
            raise ValueError(f"task_id {task_id!r} is given twice in this join")
        given.add(task_id)
        (needs.given_ids if may_exist else needs.unused_ids).append(task_id)
    for entry in step.branches:
        _note(entry, needs, given, is_nested=True)
    for then in step.then:
        _note_step(then, needs, given, may_exist=False)
