"""The dashboard's request handlers. Starlette runs them in threads, since they block on the database."""

import logging
import os
from collections import Counter
from typing import Any

from kombu.exceptions import EncodeError
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from vega_celery.app.vega import Vega
from vega_celery.calls import keys
from vega_celery.calls.promises import Promise
from vega_celery.handles import views
from vega_celery.inspection import fleet, flow, folding, impact, lookup, parsing, timeline, why
from vega_celery.lifecycle.errors import NotResumable, PromiseRejected, SetupError, UnknownTask
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import causes, overview
from vega_celery.web import gantt, guard, rendering
from vega_celery.web.metrics import Collector
from vega_celery.web.rendering import Links

logger = logging.getLogger("vega_celery")

_RUNS_PER_PAGE = 50
_MOST_EVENTS = 100
_MOST_TARGETS = 10
_MOST_KEYS = 6
_FILTERS = ("q", "state", "queue", "key", "since", "parent", "all", "held")
_NOTICES = {
    "cancelled": "Cancelled, with whatever was unfinished below it.",
    "requested": "Cancel requested: the task stops when it next checks its signal.",
    "too-late": "The task had already ended. Whatever was unfinished below it is cancelled.",
    "resumed": "This is the new run. It reuses what succeeded before.",
    "replayed": "This same run is replayed. If it still differs from its record, it is held again.",
    "decided": "You have decided this promise.",
    "decided-before": "This promise had been decided already. Nothing has changed.",
}
_QUEUE_NOTICES = {
    "paused": "You have paused the queue. Its running tasks finish.",
    "paused-before": "The queue was paused already. Nothing has changed.",
    "unpaused": "You have unpaused the queue.",
    "unpaused-before": "The queue was not paused. Nothing has changed.",
}


class Pages:
    def __init__(self, vega: Vega) -> None:
        self._vega = vega
        self._runtime = vega.runtime
        self._collector = Collector(vega)
        self._registry = CollectorRegistry()
        self._registry.register(self._collector)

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

    def task(self, request: Request) -> Response:
        runtime = self._runtime
        database = runtime.database
        task_id = lookup.full_id(runtime, _requested_id(request))
        chart = timeline.load(runtime, task_id)
        # Asked before the reads below, so that the last page of a tree that has stopped is up to date.
        is_live = not folding.has_stopped(runtime, chart.top)
        task = chart.top.snapshot
        events = [views.event(row) for row in overview.latest_events(database, task_id, _MOST_EVENTS)]
        targets = causes.targets(database, task_id, _MOST_TARGETS)
        slowest = chart.held_up_by.get(task_id)
        mentioned = {task.parent_id, task.root_id, task.cause_id, task.resumed_from, task.resumed_as, slowest}
        mentioned.add(task.waits_for.task_id if task.waits_for else None)
        mentioned |= {event.cause_id for event in events}
        mentioned |= {target.target_id for target in targets}
        others = lookup.snapshots(runtime, [other_id for other_id in mentioned if other_id is not None], brief=True)
        return self._page(
            request,
            "task.html",
            task=task,
            chart=chart,
            rows=list(gantt.rows(chart.top)),
            ticks=gantt.ticks(chart),
            why=why.explain(runtime, task_id),
            events=events,
            has_earlier=len(events) == _MOST_EVENTS,
            targets=targets,
            slowest=slowest,
            others={other.id: other for other in others},
            traceback=overview.traceback_of(database, task_id) if task.error is not None else None,
            # With no app, a row has arguments only if the app that wrote the row had `vega_show_arguments`.
            arguments=task.arguments if runtime.settings.show_arguments or not runtime.has_broker else None,
            notice=_NOTICES.get(request.query_params.get("did", "")),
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
        handle = self._vega.handle(_requested_id(request))
        return _redirect_to_task(request, handle.id, handle.cancel())

    def resume(self, request: Request) -> Response:
        earlier = self._vega.handle(_requested_id(request))
        run = earlier.resume()
        return _redirect_to_task(request, run.id, "replayed" if run.id == earlier.id else "resumed")

    def confirm_resolve(self, request: Request) -> Response:
        return self._decision_form(request, "resolve")

    def confirm_reject(self, request: Request) -> Response:
        return self._decision_form(request, "reject")

    def resolve(self, request: Request) -> Response:
        promise = self._promise(_requested_id(request))
        typed = guard.form_field(request, "text")
        try:
            has_decided = promise.resolve(parsing.json_value(typed) if typed.strip() else None)
        except (ValueError, EncodeError) as error:
            return self._decision_form(request, "resolve", typed, str(error))
        return _redirect_to_task(request, promise.id, "decided" if has_decided else "decided-before")

    def reject(self, request: Request) -> Response:
        promise = self._promise(_requested_id(request))
        has_decided = promise.reject(PromiseRejected(guard.form_field(request, "text").replace("\r\n", "\n")))
        return _redirect_to_task(request, promise.id, "decided" if has_decided else "decided-before")

    def confirm_pause(self, request: Request) -> Response:
        return self._queue_form(request, "pause")

    def confirm_unpause(self, request: Request) -> Response:
        return self._queue_form(request, "unpause")

    def pause(self, request: Request) -> Response:
        has_changed = self._vega.pause(_requested_queue(request))
        return RedirectResponse(Links(request).runs(did="paused" if has_changed else "paused-before"), 303)

    def unpause(self, request: Request) -> Response:
        has_changed = self._vega.unpause(_requested_queue(request))
        return RedirectResponse(Links(request).runs(did="unpaused" if has_changed else "unpaused-before"), 303)

    def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})

    def problem(self, request: Request, error: Exception) -> Response:
        """The error page for an exception that a handler raised."""
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, SQLAlchemyError | SetupError):
            # A driver's message may quote the database's address.
            logger.warning("The dashboard cannot use the database: %s", getattr(error, "orig", None) or error)
            status, message = 503, "The database cannot be used just now. The server's log has the cause."
        elif isinstance(error, UnknownTask):
            status, message = 404, str(error)
        elif isinstance(error, NotResumable):
            status, message = 409, str(error)
        else:
            status, message = 400, str(error)
        return rendering.page(request, "problem.html", status, message=message, code=status, store="")

    def _snapshot(self, request: Request) -> Snapshot:
        task_id = lookup.full_id(self._runtime, _requested_id(request))
        found = lookup.snapshots(self._runtime, [task_id], brief=True)
        if not found:
            raise UnknownTask(task_id)
        return found[0]

    def _promise(self, task_id: str) -> Promise:
        handle = self._vega.handle(task_id)
        if not isinstance(handle, Promise):
            raise HTTPException(409, f"task {task_id} is not a promise")
        return handle

    def _decision_form(self, request: Request, action: str, typed: str = "", problem: str | None = None) -> Response:
        """With a `problem`, the form comes back with what was typed."""
        task = self._snapshot(request)
        waiters = causes.count_waiters(self._runtime.database, self._promise(task.id).id)
        return self._form(
            request,
            "decide.html",
            status=200 if problem is None else 400,
            task=task,
            action=action,
            waiters=waiters,
            typed=typed,
            problem=problem,
            longest=guard.LONGEST_FIELD,
        )

    def _queue_form(self, request: Request, action: str) -> Response:
        queue = _requested_queue(request)
        return self._form(
            request,
            "pause.html",
            action=action,
            queue=queue,
            paused=flow.paused_queue(self._runtime.database, queue),
            workers=fleet.served(fleet.workers(self._runtime))[queue],
            now=lookup.now(self._runtime),
        )

    def _form(self, request: Request, template: str, **values: Any) -> Response:
        token = guard.form_token(request)
        return guard.with_form_cookie(request, self._page(request, template, csrf=token, **values), token)

    def _page(self, request: Request, template: str, **values: Any) -> Response:
        name = self._vega.app.main if self._runtime.has_broker else None
        store = name or os.path.basename(self._runtime.database.url.database or "")
        return rendering.page(request, template, store=store, **values)


def _requested_id(request: Request) -> str:
    """The id in the path or, for an id that cannot go in a path, in the query."""
    return request.path_params["id"] or request.query_params.get("id", "")


def _requested_queue(request: Request) -> str:
    try:
        return checks.identifier("queue", request.query_params.get("queue", ""))
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def _redirect_to_task(request: Request, task_id: str, outcome: str) -> Response:
    address = Links(request).task(task_id)
    separator = "&" if "?" in address else "?"
    return RedirectResponse(f"{address}{separator}did={outcome}", 303)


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
