"""What each address does. Starlette runs these in threads, since they block on the database."""

import logging
import os
from collections import Counter
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from vega_celery.app.vega import Vega
from vega_celery.calls import keys
from vega_celery.handles import views
from vega_celery.inspection import fleet, folding, impact, lookup, timeline, typed, why
from vega_celery.lifecycle.errors import NotResumable, SetupError, UnknownTask
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import causes, overview
from vega_celery.web import gantt, guard, rendering
from vega_celery.web.metrics import Collector
from vega_celery.web.rendering import Links

logger = logging.getLogger("vega_celery")

_RUNS, _EVENTS, _TARGETS = 50, 100, 10
_FILTERS = ("q", "state", "queue", "key", "since", "parent", "all")
_OUTCOMES = {
    "cancelled": "Cancelled, with whatever was unfinished below it.",
    "requested": "Cancel requested: the task stops when it next checks its signal.",
    "too-late": "The task had already ended. Whatever was unfinished below it is cancelled.",
    "resumed": "This is the new run. It reuses what succeeded before.",
}


class Pages:
    def __init__(self, vega: Vega) -> None:
        self._vega, self._runtime = vega, vega.runtime
        self._collector = Collector(vega)
        self._registry = CollectorRegistry()
        self._registry.register(self._collector)

    def runs(self, request: Request) -> Response:
        runtime = self._runtime
        query = {name: request.query_params.get(name, "") for name in _FILTERS}
        wanted = _filter(query, request.query_params.get("before", ""))
        ids = overview.newest_ids(runtime.database, wanted, _RUNS + 1)
        counted = self._collector.census.read_if_quick()
        counts, workers = counted or {}, [it for it in fleet.workers(runtime) if it.queues]
        totals: Counter[State] = Counter()
        for (_, state), count in counts.items():
            totals[state] += count.tasks
        served = Counter(queue for worker in workers for queue in worker.queues)
        return self._page(
            request,
            "runs.html",
            query=query,
            wanted=wanted,
            tasks=lookup.snapshots(runtime, ids[:_RUNS], brief=True),
            short=lookup.short_ids(runtime, ids),
            has_older=len(ids) > _RUNS,
            is_counting=counted is None,
            counts=counts,
            totals=totals,
            queues=sorted({*served, *(queue for queue, _ in counts)}, key=lambda queue: (not queue, queue)),
            served=served,
            workers=workers,
            held=fleet.held_keys(runtime),
            now=lookup.now(runtime),
        )

    def task(self, request: Request) -> Response:
        runtime, database = self._runtime, self._runtime.database
        task_id = lookup.full_id(runtime, _id_in(request))
        chart = timeline.load(runtime, task_id)
        # Asked before the reads below, so that the last page of a tree that has stopped is up to date.
        is_live = not folding.has_stopped(runtime, chart.top)
        task = chart.top.snapshot
        events = [views.event(row) for row in overview.latest_events(database, task_id, _EVENTS)]
        targets = causes.targets(database, task_id, _TARGETS)
        slowest = chart.held_up_by.get(task_id)
        mentioned = {task.parent_id, task.root_id, task.cause_id, task.resumed_from, task.resumed_as, slowest}
        mentioned |= {*(it.cause_id for it in events), *(it.target_id for it in targets)}
        others = lookup.snapshots(runtime, [it for it in mentioned if it is not None], brief=True)
        return self._page(
            request,
            "task.html",
            task=task,
            chart=chart,
            rows=list(gantt.rows(chart.top)),
            ticks=gantt.ticks(chart),
            why=why.explain(runtime, task_id),
            events=events,
            has_earlier=len(events) == _EVENTS,
            targets=targets,
            slowest=slowest,
            others={it.id: it for it in others},
            traceback=overview.traceback_of(database, task_id) if task.error is not None else None,
            # With no app, a row has arguments only if the app that wrote it showed them.
            arguments=task.arguments if runtime.settings.show_arguments or not runtime.has_broker else None,
            notice=_OUTCOMES.get(request.query_params.get("did", "")),
            is_live=is_live,
            now=chart.now,
        )

    def confirm_cancel(self, request: Request) -> Response:
        task = self._snapshot(request)
        return self._form(request, "cancel.html", task=task, impact=impact.of_cancel(self._runtime, task.id))

    def confirm_resume(self, request: Request) -> Response:
        task = self._snapshot(request)
        return self._form(request, "resume.html", task=task, impact=impact.of_resume(self._runtime, task.id))

    def cancel(self, request: Request) -> Response:
        handle = self._vega.handle(_id_in(request))
        return _see(request, handle.id, handle.cancel())

    def resume(self, request: Request) -> Response:
        return _see(request, self._vega.handle(_id_in(request)).resume().id, "resumed")

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})

    def problem(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, SQLAlchemyError | SetupError):
            # A driver's message may quote the database's address.
            logger.warning("The dashboard cannot use the database: %s", getattr(error, "orig", None) or error)
            status, message = 503, "The database cannot be used just now. The server's log has the cause."
        else:
            status = 404 if isinstance(error, UnknownTask) else 409 if isinstance(error, NotResumable) else 400
            message = str(error)
        return rendering.page(request, "problem.html", status, message=message, code=status, store="")

    def _snapshot(self, request: Request) -> Snapshot:
        task_id = lookup.full_id(self._runtime, _id_in(request))
        for found in lookup.snapshots(self._runtime, [task_id], brief=True):
            return found
        raise UnknownTask(task_id)

    def _form(self, request: Request, template: str, **values: Any) -> Response:
        token = guard.form_token(request)
        return guard.remember(request, self._page(request, template, csrf=token, **values), token)

    def _page(self, request: Request, template: str, **values: Any) -> Response:
        name = self._vega.app.main if self._runtime.has_broker else None
        store = name or os.path.basename(self._runtime.database.url.database or "")
        return rendering.page(request, template, store=store, **values)


def _id_in(request: Request) -> str:
    return request.path_params["id"] or request.query_params.get("id", "")


def _see(request: Request, task_id: str, outcome: str) -> Response:
    address = Links(request).task(task_id)
    return RedirectResponse(f"{address}{'&' if '?' in address else '?'}did={outcome}", 303)


def _filter(query: dict[str, str], before: str) -> overview.Filter:
    def text(name: str, given: str) -> str | None:
        return checks.identifier(name, given) if given else None

    try:
        return overview.Filter(
            states=typed.states(query["state"]) if query["state"] else (),
            key=keys.stored(query["key"]) if query["key"] else None,
            queue=text("queue", query["queue"]),
            younger_than=typed.duration(query["since"]) if query["since"] else None,
            # What somebody searches for may lie anywhere in a tree.
            roots=not any(query[name].strip() for name in ("all", "q", "key", "parent")),
            parent=text("parent", query["parent"]),
            text=text("the search", query["q"].strip()),
            before=text("before", before),
        )
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
