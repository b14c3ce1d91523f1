"""Resumes or cancels every task that matches a filter, oldest first.

Each run is resumed, and each few tasks are cancelled, in a transaction of their own. What has been done no longer
matches, and what fails after the start is left out. So it is safe to interrupt, and to repeat.
"""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from vega_celery.calls import acting, finding
from vega_celery.lifecycle.drafts import BRANCH_ROLES, Plan
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.filters import Filter
from vega_celery.lifecycle.states import FINAL, WAITING, CancelReason, State, Word
from vega_celery.runtime import ambient
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, previews
from vega_celery.settle.runs import top_of
from vega_celery.store import dry_run
from vega_celery.store.reads import overview, step_reads, task_reads
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.unit_of_work import FEW

_PAGE = 1000
_MOST_REFUSALS = 5

Rows = Mapping[Any, Found]
"""A page of matches and their ancestors, by id."""


class NoFilter(TypeError):
    pass


class Skip(Word):
    LIVE_WORKFLOW = "live-workflow"
    CANCELLED = "cancelled"
    NOT_NEEDED = "not-needed"  # its run has gone on without it
    REFUSED = "refused"
    CLEAN_UP = "clean-up"


@dataclass
class Tally:
    """What a resume or a cancel of many tasks has done, or in a dry run would do."""

    matches: int
    done: int = 0
    """The runs that were resumed, or the matches that were cancelled."""
    alone: int = 0
    """Those of the resumed runs that are part of a larger one, which does not hear of them."""
    skipped: Counter[Skip] = field(default_factory=Counter)
    refusals: list[str] = field(default_factory=list)
    """Why the first few that were `refused` were."""


OnProgress = Callable[[int, Tally], object]
"""Is given how many matches have been looked at."""


class Sweep(ABC):
    """One pass over the matches."""

    def __init__(self, runtime: Runtime, wanted: Filter) -> None:
        if replace(wanted, as_of=None) == Filter():
            raise NoFilter("give at least one filter: with none, every task would match")
        self._runtime = runtime
        self.wanted = replace(wanted, as_of=wanted.as_of or overview.clock(runtime.database))
        self._search = finding.search(runtime, self._narrowed(self.wanted))
        self.tally = Tally(self._search.total)
        self.looked_at = 0
        self.tried = 0
        """How many of those in `tally.done` the dry run has tried. The others have only been counted."""
        self.position: int | None = 0
        """The `seq` after which to go on, or None at the end."""
        self._tries_until: float | None = None  # set in a dry run

    def act(self, seconds: float = math.inf, on_progress: OnProgress | None = None) -> "Sweep":
        """Goes on from `position`, for about that long."""
        ambient.refuse_in_workflow("a resume or a cancel by filters", "call it with ctx.step")
        until = time.monotonic() + seconds
        for done in self._batches():
            self.looked_at += len(done)
            self.position = done[-1].seq
            if on_progress is not None:
                on_progress(self.looked_at, self.tally)
            if time.monotonic() > until:
                return self
        self.position = None
        return self

    def preview(
        self, trying: float = math.inf, seconds: float = math.inf, on_progress: OnProgress | None = None
    ) -> "Sweep":
        """A dry run, which after `trying` seconds only counts."""
        self._tries_until = time.monotonic() + trying
        return self.act(seconds, on_progress)

    def _batches(self) -> Iterator[list[Found]]:
        while page := self._search.oldest(_PAGE, self.position or 0):
            rows = task_reads.with_ancestors(self._runtime.database, [match.id for match in page])
            for start in range(0, len(page), FEW):
                batch = page[start : start + FEW]
                self._take([rows[match.id] for match in batch if match.id in rows], rows)
                yield batch
            if len(page) < _PAGE:
                return

    def _is_trying(self) -> bool:
        return time.monotonic() < (self._tries_until or 0)

    @abstractmethod
    def _narrowed(self, wanted: Filter) -> Filter: ...

    @abstractmethod
    def _take(self, matches: list[Found], rows: Rows) -> None: ...


class Resumes(Sweep):
    def __init__(self, runtime: Runtime, wanted: Filter) -> None:
        super().__init__(runtime, wanted)
        self.effects = previews.Resume()
        self._is_resumed: dict[str, bool] = {}  # by the id of each top so far

    def _narrowed(self, wanted: Filter) -> Filter:
        return replace(wanted, unresolved=True)

    def _take(self, matches: list[Found], rows: Rows) -> None:
        for match in matches:
            top = match if match.is_held else top_of(match, rows.get)
            if top.resumed_id is None and top.id not in self._is_resumed:
                skip = self._why_to_skip(match, top, rows) or self._resume(top)
                self._is_resumed[top.id] = skip is None
                if skip is None:
                    self.tally.done += 1
                    self.tally.alone += top.parent_id is not None and not top.is_held
                else:
                    self.tally.skipped[skip] += 1

    def _why_to_skip(self, match: Found, top: Found, rows: Rows) -> Skip | None:
        if top.is_held:
            return None
        # Nothing else runs clean-up again, and a cancel is just when it is needed.
        line = [top] if top.spared else list(_upwards(top, rows))
        if any(row.is_workflow and row.state not in FINAL for row in line):
            return Skip.LIVE_WORKFLOW
        if not top.spared and self._has_gone_on_without(top, rows.get(top.parent_id)):
            return Skip.NOT_NEEDED
        reasons = {row.reason for row in line} - {None}
        if State.CANCELLED not in (self.wanted.state or ()):
            return Skip.CANCELLED if reasons else None
        # To ask for what an error has cancelled is not to ask for a run that somebody has given up since.
        is_for_an_error = match.reason is not None and match.error_source is not None
        return Skip.CANCELLED if is_for_an_error and reasons != {CancelReason.DEP_FAILURE} else None

    def _has_gone_on_without(self, top: Found, parent: Found | None) -> bool:
        """Whether its work may have been done in another way, as by a second provider."""
        if parent is None:
            return False
        is_in_a_race = top.role in BRANCH_ROLES and Plan.load(parent.plan or "{}").need is not None
        if is_in_a_race or top.reason == CancelReason.PARENT:
            return True
        return bool(parent.is_workflow) and step_reads.has_seen_end(self._runtime.database, parent.id, top.id)

    def _resume(self, top: Found) -> Skip | None:
        try:
            if self._tries_until is None:
                acting.resume(self._runtime, top.id, compensated_only=True)
            elif self._is_trying():
                found = acting.preview_resume(self._runtime, top.id, compensated_only=True)
                self.effects.add(found or previews.Resume())
                self.tried += 1
        except NotResumable as refusal:
            if self._tries_until is not None and self._is_resumed.get(refusal.instead or ""):
                # What it depends on has been resumed by then.
                self.effects.add(acting.preview_next_run(self._runtime, top.id))
                self.tried += 1
                return None
            self.tally.refusals = [*self.tally.refusals, str(refusal)][:_MOST_REFUSALS]
            return Skip.REFUSED
        return None


class Cancels(Sweep):
    def __init__(self, runtime: Runtime, wanted: Filter) -> None:
        super().__init__(runtime, wanted)
        self.effects = previews.Cancel()

    def _narrowed(self, wanted: Filter) -> Filter:
        stoppable = WAITING | {State.RUNNING}
        return replace(wanted, state=stoppable if wanted.state is None else stoppable & wanted.state)

    def _take(self, matches: list[Found], rows: Rows) -> None:
        # A repeat must not cancel the compensations that the first cancel has started.
        taken = [match for match in matches if not any(row.spared for row in _upwards(match, rows))]
        self.tally.skipped += Counter({Skip.CLEAN_UP: len(matches) - len(taken)})
        cancel = partial(cancelling.revoke, ids=[match.id for match in taken])
        stripes = [match.stripe for match in taken]
        if self._tries_until is None:
            self._runtime.apply(cancel, stripes)
            self._runtime.mode.after_call()
        elif self._is_trying():
            self.effects.add(dry_run.run(self._runtime.database, partial(previews.of_cancel, cancel=cancel), stripes))
            self.tried += len(taken)
        self.tally.done += len(taken)


def _upwards(row: Found | None, rows: Rows) -> Iterator[Found]:
    while row is not None:
        yield row
        row = rows.get(row.parent_id)
