"""Pausing a queue, and ending its pause."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from vega_celery.inspection import fleet, flow, lookup
from vega_celery.runtime import checks
from vega_celery.web.pages.base import Pages
from vega_celery.web.rendering import Links


class QueuePages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/pause", self.confirm_pause),
            Route("/pause", self.pause, methods=["POST"]),
            Route("/unpause", self.confirm_unpause),
            Route("/unpause", self.unpause, methods=["POST"]),
        ]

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


def _requested_queue(request: Request) -> str:
    try:
        return checks.identifier("queue", request.query_params.get("queue", ""))
    except ValueError as error:
        raise HTTPException(400, str(error)) from None
