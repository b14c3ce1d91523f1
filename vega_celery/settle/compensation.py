"""Runs a join's compensation, once, after the join has ended without success and its branches have stopped."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from vega_celery.joins import merge
from vega_celery.lifecycle import values
from vega_celery.lifecycle.drafts import COLUMNS, Draft, Phase, Role, compensation_id
from vega_celery.lifecycle.states import State
from vega_celery.settle import writing
from vega_celery.settle.work import Work
from vega_celery.store import branches, tree, waits
from vega_celery.store.rows import Row
from vega_celery.store.waits import Why


def dump(steps: Sequence[Draft]) -> bytes:
    """The steps wait inside the join's row, so a join that succeeds leaves no trace of them."""

    def stored(value: object) -> object:
        return [base64.b64encode(value).decode()] if isinstance(value, bytes) else value

    return values.to_json([{name: stored(value) for name, value in step.columns().items()} for step in steps])


def _load(stored: bytes) -> list[Draft]:
    def loaded(value: Any) -> Any:
        return base64.b64decode(value[0]) if isinstance(value, list) else value

    return [Draft(**{name: loaded(step[name]) for name in COLUMNS if name in step}) for step in json.loads(stored)]


def is_owed(join: Row) -> bool:
    return join.compensates and join.state in (State.ERROR, State.CANCELLED)


def borrowed(work: Work, join: Row) -> list[Row]:
    """A join that never got past its gate took up none of them."""
    lent = waits.of(work, join, [Why.BRANCH]) if join.borrows and join.phase != Phase.GATED else []
    return list(work.rows(wait.target_id for wait in lent).values())


def start(work: Work, join: Row) -> None:
    join.compensates = False
    began = any(found.attempt or found.state == State.SUCCESS for found in tree.descendants(work, join))
    if not began and not any(row.attempt or row.state is State.SUCCESS for row in borrowed(work, join)):
        return
    drafts = _load(work.blob(join, "undo") or b"[]")
    for at, draft in enumerate(drafts):
        draft.id = compensation_id(join.id, at)
    if drafts[0].takes_input:
        drafts[0].input = merge.real_outcomes(join.named, branches.outcomes(work, join, True))
    branches.spend(work, join)
    for lent in borrowed(work, join):
        lent.spent |= lent.state is State.SUCCESS
    work.to_admit += writing.write_chain(work, drafts, join, Role.UNDO, spared=True)


def release_arguments(work: Work, join: Row) -> None:
    """The branches kept their arguments in case a resume had to run them again. The join has succeeded."""
    tree.stop_keeping_arguments(work, tree.parts(work, join))
