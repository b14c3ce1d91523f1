"""Gathers neighbouring branches of one task, with the same options, into series that one statement writes.

Each branch's message is composed, and those with the same route form a series. If nothing but Celery takes part in
composing, one message serves as the template for all the branches.
"""

from collections.abc import Callable, Iterator
from typing import Any

from vega_celery.calls import composing, starter
from vega_celery.calls.drafting import Drafter
from vega_celery.calls.parts import Answered, Part
from vega_celery.lifecycle.drafts import Borrowed, Branch, Draft, Entry, Series
from vega_celery.lifecycle.offers import Form
from vega_celery.runtime import ambient
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.routing import ANY_QUEUE
from vega_celery.runtime.spellings import Bytes
from vega_celery.runtime.workflows import parts
from vega_celery.runtime.workflows.workflow import OpenCall

_SHORTEST_SERIES = 64
# These two also decide where a join's digest is cut into pieces, so a change to either would change stored ids.
_LONGEST_SERIES = 5000
_SERIES_BYTES = 4 << 20


def _template_from(drafter: Drafter, args: Any, kwargs: Any) -> Draft | None:
    """The draft of the first branch, if the others need not be composed."""
    if drafter.flow.depends_on_arguments or composing.is_observed(drafter.task):
        return None
    return Part(drafter, is_template=True).call(args, kwargs)


class KeyedBranches:
    """Drafts alike branches that have keys. They form no series, but can have a template too."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._template: Draft | None = None
        self._is_first = True

    def draft(self, args: Any, kwargs: Any) -> Draft:
        if self._is_first:
            self._is_first = False
            self._template = _template_from(self.drafter, args, kwargs)
        if self._template is None:
            return Part(self.drafter).call(args, kwargs)
        return self.drafter.like(self._template, args, kwargs)


class SeriesBuilder:
    def __init__(
        self,
        drafter: Drafter,
        may_use_parcels: bool,
        add_to_digest: Callable[[Bytes, bytes], object],
        opened: OpenCall | None,
        form: Form,
    ) -> None:
        """`opened` is the workflow's call that makes the join, if any, and `form` that of the branches in it."""
        self._opened = opened
        self._form = form
        self._offered_by = None if opened is None else parts.offered_by(opened)
        self._drafter = drafter
        self._add_to_digest = add_to_digest
        needs_own_message = drafter.task.rate_limit or drafter.is_workflow or self._offered_by
        self._may_use_parcels = may_use_parcels and not needs_own_message and drafter.runtime.mode.has_parcels
        self._template: Draft | None = None  # set if the branches need not be composed one by one
        self._route: tuple[Draft, Any] | None = None  # what the composed branches of the open series have in common
        self._series: Series | None = None
        self._digests: list[bytes] = []  # of the branches since the last `close`
        self._size = 0  # the bytes in `_digests`
        self._is_first = True

    def add(self, name: str | None, args: Any, kwargs: Any) -> Iterator[Entry]:
        """Takes one branch, and yields the entries that are complete."""
        if len(self._digests) == _LONGEST_SERIES or self._size > _SERIES_BYTES:
            yield from self.close()
        drafter = self._drafter
        if self._is_first and (template := _template_from(drafter, args, kwargs)):
            self._template = self._as_template(template)
        self._is_first = False
        if self._template is None:
            digest = drafter.digest(args, kwargs)
            yield from self._add_composed(name, args, kwargs)
        else:
            digest = drafter.payload(args, kwargs)
            likeness = self._likeness(self._template, args, kwargs)
            self._append(self._template, name, likeness, digest, drafter.shown(args, kwargs))
        self._digests.append(digest)
        self._size += len(digest)

    def close(self) -> Iterator[Entry]:
        """Adds the branches so far to the join's digest, and yields those that have not been yielded."""
        if self._digests and ambient.current().attempt is not None:
            name = starter.name_in_call(self._drafter.runtime, self._drafter.task)
            self._add_to_digest(name, b" " + b"\0".join(self._digests))
        self._digests = []
        self._size = 0
        yield from self._close_series()

    def _add_composed(self, name: str | None, args: Any, kwargs: Any) -> Iterator[Entry]:
        try:
            draft = Part(self._drafter).call(args, kwargs)
        except Answered as answered:
            yield from self._close_series()
            yield Borrowed(name, answered.task_id)
            return
        likeness = self._likeness(draft, args, kwargs)
        is_plain = draft.starts_at_once and draft.has_new_id and not draft.continues
        # If only the exchange knows the queue, it may route by any header, so the branch needs its own message.
        if not is_plain or draft.queue == ANY_QUEUE:
            yield from self._close_series()
            yield Branch(name, [draft.but(likeness=likeness, offered_by=self._offered_by)])
            return
        template = self._as_template(draft)
        route = (template.but(options=None), messages.route_of(draft.options or b""))
        if route != self._route:
            yield from self._close_series()
        self._route = route
        series = self._append(template, name, likeness, draft.payload or b"", draft.shown)
        series.ids.append(draft.id or "")
        series.options.append(draft.options or b"")

    def _append(
        self, template: Draft, name: str | None, likeness: str | None, payload: bytes, shown: bytes | None
    ) -> Series:
        if self._series is None:
            uses_parcels = self._may_use_parcels and template.max_recoveries > 0
            self._series = Series(template, payloads=[], names=[], shown=[], rides=uses_parcels)
        series = self._series
        series.payloads.append(payload)
        series.names.append(name)
        series.shown.append(shown)
        if likeness is not None:
            series.likenesses.append(likeness)
        return series

    def _close_series(self) -> Iterator[Entry]:
        """Yields the open series, or its branches one by one if it is too short."""
        series = self._series
        self._series = None
        if series is None:
            return
        if len(series.payloads) >= _SHORTEST_SERIES:
            yield series
        else:
            yield from series.branches()

    def _likeness(self, draft: Draft, args: Any, kwargs: Any) -> str | None:
        return None if self._opened is None else parts.likeness(self._opened, self._form, draft, args, kwargs)

    def _as_template(self, draft: Draft) -> Draft:
        return draft.but(id=None, has_new_id=False, payload=None, shown=None, offered_by=self._offered_by)
