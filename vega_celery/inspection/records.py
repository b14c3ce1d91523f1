"""Workflows' records, cut down to the lines of a tree. A long record keeps its notable calls, and counts the rest."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from vega_celery.handles import views
from vega_celery.inspection import lookup
from vega_celery.lifecycle.snapshots import Step
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import CARRIED, Answer, CallKind
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import step_reads
from vega_celery.store.reads.task_reads import Found


@dataclass(frozen=True)
class Entry(Step):
    """A call that has a line of its own: a step, a sleep, a wait, or a start that was refused."""

    kind: str
    target_id: str | None
    """What a wait is for."""
    until: datetime | None
    """The end of a sleep, or the timeout of a wait."""
    timed_out: bool
    started_ids: list[str]
    """The tasks that a step started, unless they are more than about a hundred."""


@dataclass(frozen=True)
class CallName:
    """Enough of a call to tell a person which one is meant."""

    kind: str
    name: str
    number: int | None
    """None for a call of the try before, which this try has not made again."""
    task_id: str | None
    """The task that the call started."""

    @classmethod
    def of(cls, row: Found) -> "CallName":
        return cls(row.kind, row.name, row.number + 1 if row.number < CARRIED else None, row.target)


@dataclass(frozen=True)
class Record:
    entries: list[Entry]
    folded: dict[State, int]
    """The entries that are left out, by state."""


def load(
    runtime: Runtime, ids: Sequence[str], opened: Sequence[str], *, brief: bool, widest: int, most: int
) -> dict[str, Record]:
    """The records of these workflows, with at most three statements.

    Only those in `opened` get entries, in that order, until there are `most`. One with more than `widest` is folded.
    """
    database = runtime.database
    counts: dict[str, Counter[State]] = defaultdict(Counter)
    for group in step_reads.tally(database, ids) if ids else ():
        counts[group.task_id][views.step_state(group)] += group.calls
    narrow: list[str] = []
    wide: list[str] = []
    for task_id in opened:
        total = counts[task_id].total()
        needed = step_reads.MOST_NOTABLE if total > widest else total
        if 0 < needed <= most:
            most -= needed
            (wide if total > widest else narrow).append(task_id)
    rows = step_reads.lines(database, narrow, brief) if narrow else []
    rows += step_reads.notable_lines(database, wide, brief) if wide else []
    entries = defaultdict(list)
    for row in rows:
        entries[row.task_id].append(entry(runtime, row, brief))
    for task_id in narrow:
        counts[task_id].clear()  # they were all read, whatever has changed since they were counted
    return {
        task_id: Record(entries[task_id], counts[task_id] - Counter(kept.state for kept in entries[task_id]))
        for task_id in ids
    }


def entry(runtime: Runtime, row: Found, brief: bool) -> Entry:
    step = views.step(runtime, lookup.with_brief_error(row) if brief else row)
    # A wait's value is only a copy of another task's.
    value = lookup.or_large(step.value, row) if row.kind == CallKind.STEP else None
    had_timeout = row.until is not None or row.source is not None  # a reused wait has lost its time
    return Entry(
        **vars(replace(step, value=value)),
        kind=row.kind,
        target_id=row.target,
        started_ids=json.loads(row.started or b"[]"),
        until=None if row.until is None else views.to_datetime(row.until),
        timed_out=row.kind == CallKind.WAIT and row.answer == Answer.ERROR and row.saw is None and had_timeout,
    )
