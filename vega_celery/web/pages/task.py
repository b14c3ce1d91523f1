"""The page of one task."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from vega_celery.handles import views
from vega_celery.inspection import folding, logs, lookup, phrases, timeline, why
from vega_celery.store.reads import causes, overview
from vega_celery.web import gantt, notices
from vega_celery.web.pages.base import Pages, requested_id

_MOST_EVENTS = 100
_MOST_TARGETS = 10
_MOST_LOG_LINES = 10


class TaskPages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/tasks/{id:path}", self.task),
            Route("/result/{id:path}", self.result),
        ]

    def task(self, request: Request) -> Response:
        runtime = self._runtime
        database = runtime.database
        task_id = lookup.full_id(runtime, requested_id(request))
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
        mentioned |= {event.detail.holder_id for event in events if event.detail}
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
            log=logs.tail(runtime, task_id, _MOST_LOG_LINES),
            is_large=isinstance(task.data, lookup.Large),
            notice=notices.of_task(task, request.query_params.get("did", "")),
            is_live=is_live,
            now=chart.now,
        )

    def result(self, request: Request) -> Response:
        """The whole result, as text."""
        task = self._vega.handle(lookup.full_id(self._runtime, requested_id(request))).snapshot()
        text = phrases.value(task.data, indent=2) + "\n"
        return PlainTextResponse(text.encode(errors="backslashreplace"))
