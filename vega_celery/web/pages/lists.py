"""The list of runs, and the metrics, which share its counts."""

from collections import Counter

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.app.vega import Vega
from vega_celery.calls import keys
from vega_celery.inspection import fleet, flow, lookup, parsing
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import overview
from vega_celery.web.metrics import Collector
from vega_celery.web.pages.base import Pages

_RUNS_PER_PAGE = 50
_MOST_KEYS = 6
_FILTERS = ("q", "state", "queue", "key", "since", "parent", "all", "held")
_QUEUE_NOTICES = {
    "paused": "You have paused the queue. Its running tasks finish.",
    "paused-before": "The queue was paused already. Nothing has changed.",
    "unpaused": "You have unpaused the queue.",
    "unpaused-before": "The queue was not paused. Nothing has changed.",
}


class ListPages(Pages):
    def __init__(self, vega: Vega) -> None:
        super().__init__(vega)
        self._collector = Collector(vega)
        self._registry = CollectorRegistry()
        self._registry.register(self._collector)

    def routes(self) -> list[Route]:
        return [
            Route("/", self.runs),
            Route("/metrics", self.metrics),
        ]

    def runs(self, request: Request) -> Response:
        runtime = self._runtime
        query = {name: request.query_params.get(name, "") for name in _FILTERS}
        wanted = _filter(query, request.query_params.get("before", ""))
        ids = overview.newest_ids(runtime.database, wanted, _RUNS_PER_PAGE + 1)
        counted = self._collector.census.read_if_quick()
        counts = counted or {}
        workers = [worker for worker in fleet.workers(runtime) if worker.queues]
        totals: Counter[State] = Counter()
        for (_, state), count in counts.items():
            totals[state] += count.tasks
        served = fleet.served(workers)
        held_back = flow.load(runtime.database, _MOST_KEYS)
        paused = {it.queue for it in held_back.paused}
        return self._page(
            request,
            "runs.html",
            query=query,
            wanted=wanted,
            tasks=lookup.snapshots(runtime, ids[:_RUNS_PER_PAGE], brief=True),
            short=lookup.short_ids(runtime, ids),
            has_older=len(ids) > _RUNS_PER_PAGE,
            is_counting=counted is None,
            counts=counts,
            totals=totals,
            queues=sorted({*served, *paused, *(queue for queue, _ in counts)}, key=lambda queue: (not queue, queue)),
            served=served,
            workers=workers,
            held_workflows=self._collector.census.held().total(),
            held=fleet.held_keys(runtime),
            flow=held_back,
            paused=paused,
            notice=_QUEUE_NOTICES.get(request.query_params.get("did", "")),
            now=lookup.now(runtime),
        )

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})


def _filter(query: dict[str, str], before: str) -> overview.Filter:
    def checked(name: str, given: str) -> str | None:
        return checks.identifier(name, given) if given else None

    try:
        return overview.Filter(
            states=parsing.states(query["state"]) if query["state"] else (),
            key=keys.stored(query["key"]) if query["key"] else None,
            queue=checked("queue", query["queue"]),
            younger_than=parsing.duration(query["since"]) if query["since"] else None,
            # A search covers children too, since the task that is sought may be anywhere in a tree.
            roots=not any(query[name].strip() for name in ("all", "q", "key", "parent", "held")),
            held=bool(query["held"]),
            parent=checked("parent", query["parent"]),
            text=checked("the search", query["q"].strip()),
            before=checked("before", before),
        )
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
