"""The page of what one task's body has logged."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.inspection import logs
from vega_celery.web.pages.base import Pages

_MOST_LINES = 2000


class LogPages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/logs/{id:path}", self.logs),
        ]

    def logs(self, request: Request) -> Response:
        runtime = self._runtime
        task = self._snapshot(request)
        # Asked before the lines are read, so that the last page has the last lines.
        is_live = logs.Follower(runtime, task.id).may_grow() or not task.state.is_final
        log = logs.tail(runtime, task.id, _MOST_LINES)
        return self._page(
            request, "logs.html", task=task, log=log, why_none=logs.why_none(runtime, task), is_live=is_live
        )
