"""The lists of runs, errors and held keys, and the metrics, which share their counts."""

import time
from collections import Counter
from dataclasses import replace

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.app.vega import Vega
from vega_celery.calls import finding
from vega_celery.inspection import fleet, flow, lookup
from vega_celery.lifecycle.filters import Filter
from vega_celery.lifecycle.states import ACTIVE, FINAL, UNSUCCESSFUL, State
from vega_celery.store.reads.search import Search
from vega_celery.store.reads.task_reads import Found
from vega_celery.web import notices, queries
from vega_celery.web.metrics import Collector
from vega_celery.web.pages.base import Pages
from vega_celery.web.rendering import Links

_PER_PAGE = 50
_MOST_FLOW_KEYS = 6
_MOST_HELD_KEYS = 12
_SLOW_COUNT = 0.05  # seconds
_COUNT_IS_KEPT = 10  # times as long as a slow one took


class ListPages(Pages):
    def __init__(self, vega: Vega) -> None:
        super().__init__(vega)
        self._collector = Collector(vega)
        self._registry = CollectorRegistry()
        self._registry.register(self._collector)
        self._totals: dict[Filter, tuple[int, float]] = {}  # slow counts, each with the time until which it is kept

    def routes(self) -> list[Route]:
        pages = {"/": self.runs, "/errors": self.errors, "/keys": self.keys, "/metrics": self.metrics}
        return [Route(path, page) for path, page in pages.items()]

    def runs(self, request: Request) -> Response:
        runtime = self._runtime
        query = queries.of(request)
        wanted = queries.filter_of_runs(query)
        search = finding.search(runtime, wanted)
        found, has_newer, has_older = _page_of(search, request)
        ids = [row.id for row in found]
        counted = self._collector.census.read_if_quick()
        counts = counted or {}
        workers = [worker for worker in fleet.workers(runtime) if worker.queues]
        totals: Counter[State] = Counter()
        for (_, state), count in counts.items():
            totals[state] += count.tasks
        served = fleet.served(workers)
        held_back = flow.load(runtime.database, _MOST_FLOW_KEYS)
        paused = {it.queue for it in held_back.paused}
        unserved: Counter[str] = Counter()  # the tasks that need a worker, by each queue that has none
        for (queue, state), count in counts.items():
            is_ready = state in (State.QUEUED, State.PARKED_COORDINATOR) and queue not in paused
            if queue and not served[queue] and (is_ready or state in ACTIVE):
                unserved[queue] += count.tasks
        links = Links(request)
        states = wanted.state or set(State)
        is_narrowed = replace(wanted, roots=False) != Filter()
        return self._page(
            request,
            "runs.html",
            query=query,
            wanted=wanted,
            tasks=lookup.snapshots(runtime, ids, brief=True),
            short=lookup.short_ids(runtime, ids),
            total=self._total(wanted, search) if has_newer or has_older else len(ids),
            newer=has_newer and (links.runs(after=found[0].seq, **query) if found else links.runs(**query)),
            older=has_older and links.runs(before=found[-1].seq, **query),
            is_narrowed=is_narrowed,
            may_resume=is_narrowed and (states & UNSUCCESSFUL or wanted.held),
            may_cancel=is_narrowed and states - FINAL,
            is_counting=counted is None,
            counts=counts,
            totals=totals,
            queues=sorted({*served, *paused, *(queue for queue, _ in counts)}, key=lambda queue: (not queue, queue)),
            served=served,
            unserved=unserved,
            workers=workers,
            held_workflows=self._collector.census.held().total(),
            held=fleet.held_keys(runtime, _MOST_HELD_KEYS),
            flow=held_back,
            paused=paused,
            notice=notices.of_queue(request.query_params.get("did", "")),
            now=lookup.now(runtime),
        )

    def errors(self, request: Request) -> Response:
        query = queries.of(request)
        groups, total = finding.errors(self._runtime, queries.filter_of(query), _PER_PAGE)
        now = lookup.now(self._runtime)
        return self._page(request, "errors.html", query=query, groups=groups, total=total, now=now)

    def keys(self, request: Request) -> Response:
        skipped = queries.number("from", request.query_params.get("from", "")) or 0
        keys, total = fleet.held_keys(self._runtime, _PER_PAGE, skipped)
        return self._page(request, "keys.html", keys=keys, total=total, skipped=skipped, per_page=_PER_PAGE)

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})

    def _total(self, wanted: Filter, search: Search) -> int:
        """A live page would otherwise keep the database reading a large table."""
        began = time.monotonic()
        kept = {other: count for other, count in self._totals.items() if count[1] > began}
        if wanted in kept:
            return kept[wanted][0]
        total = search.total
        if (took := time.monotonic() - began) > _SLOW_COUNT:
            self._totals = {**kept, wanted: (total, began + _COUNT_IS_KEPT * took)}
        return total


def _page_of(search: Search, request: Request) -> tuple[list[Found], bool, bool]:
    """The matches that the address asks for, newest first, and whether there are newer and older ones."""
    before, after = (queries.number(name, request.query_params.get(name, "")) for name in ("before", "after"))
    if after is not None and len(found := search.oldest(_PER_PAGE + 1, after)) > _PER_PAGE:
        return found[:_PER_PAGE][::-1], True, True
    found = search.newest(_PER_PAGE + 1, before)
    return found[:_PER_PAGE], before is not None, len(found) > _PER_PAGE
