"""Neighbouring branches of one task with the same options, gathered into runs that one statement writes.

Each is composed, and those that come out with the same route travel together. In a wide join, where nothing but
Celery takes part in composing a message, one message serves them all.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from vega_celery.calls import composing
from vega_celery.calls.drafting import Drafter
from vega_celery.calls.parts import Answered, Part
from vega_celery.lifecycle.drafts import Borrowed, Branch, Draft, Entry, Series
from vega_celery.runtime import ambient
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.routing import ANY_QUEUE

_SHORTEST_SERIES, _LONGEST_RUN, _RUN_BYTES = 64, 5000, 4 << 20


class SeriesBuilder:
    def __init__(self, drafter: Drafter, may_ride: bool, add_to_digest: Callable[[bytes], object]) -> None:
        self._drafter, self._add_to_digest = drafter, add_to_digest
        self._may_ride = may_ride and not drafter.task.rate_limit and drafter.runtime.mode.has_parcels
        self._template: Draft | None = None
        self._route: Any = None
        self._run: Series | None = None
        self._digests: list[bytes] = []
        self._size = self._count = 0

    def add(self, name: str | None, args: Any, kwargs: Any) -> Iterator[Entry]:
        if len(self._digests) == _LONGEST_RUN or self._size > _RUN_BYTES:
            yield from self.close()
        drafter = self._drafter
        self._count += 1
        if self._count == _SHORTEST_SERIES and not composing.is_observed(drafter.task):
            self._template = _as_template(Part(drafter, is_template=True).call(args, kwargs))
            if self._run is not None:
                self._run = replace(self._run, template=self._template, ids=[], options=[])
        if self._template is None:
            digest = drafter.digest(args, kwargs)
            yield from self._add_composed(name, args, kwargs)
        else:
            digest = drafter.payload(args, kwargs)
            self._append(self._template, name, digest, drafter.shown(args, kwargs))
        self._digests.append(digest)
        self._size += len(digest)

    def close(self) -> Iterator[Entry]:
        if self._digests and ambient.current().attempt is not None:
            self._add_to_digest(b"%b %b" % (self._drafter.task.name.encode(), b"\0".join(self._digests)))
        self._digests, self._size = [], 0
        yield from self._close_run()

    def _add_composed(self, name: str | None, args: Any, kwargs: Any) -> Iterator[Entry]:
        try:
            draft = Part(self._drafter).call(args, kwargs)
        except Answered as answered:
            yield from self._close_run()
            yield Borrowed(name, answered.task_id)
            return
        # An exchange that alone knows the queue may route by any header.
        if not (draft.starts_at_once and draft.has_new_id and not draft.continues) or draft.queue == ANY_QUEUE:
            yield from self._close_run()
            yield Branch(name, [draft])
            return
        template = _as_template(draft)
        route = (replace(template, options=None), messages.route_of(draft.options or b""))
        if route != self._route:
            yield from self._close_run()
        self._route = route
        run = self._append(template, name, draft.payload or b"", draft.shown)
        run.ids.append(draft.id or "")
        run.options.append(draft.options or b"")

    def _append(self, template: Draft, name: str | None, payload: bytes, shown: bytes | None) -> Series:
        run = self._run = self._run or Series(template, [], [], [], self._may_ride and template.max_recoveries > 0)
        run.payloads.append(payload)
        run.names.append(name)
        run.shown.append(shown)
        return run

    def _close_run(self) -> Iterator[Entry]:
        run, self._run = self._run, None
        if run is not None:
            yield from [run] if len(run.payloads) >= _SHORTEST_SERIES else run.branches()


def _as_template(draft: Draft) -> Draft:
    return replace(draft, id=None, has_new_id=False, payload=None, shown=None)
