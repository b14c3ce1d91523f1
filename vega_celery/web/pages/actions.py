"""Cancelling and resuming one task, each after a confirmation."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.inspection import impact
from vega_celery.web.pages.base import Pages, redirect_to_task, requested_id


class ActionPages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/cancel/{id:path}", self.confirm_cancel),
            Route("/cancel/{id:path}", self.cancel, methods=["POST"]),
            Route("/resume/{id:path}", self.confirm_resume),
            Route("/resume/{id:path}", self.resume, methods=["POST"]),
        ]

    def confirm_cancel(self, request: Request) -> Response:
        task = self._snapshot(request)
        return self._form(request, "cancel.html", task=task, impact=impact.of_cancel(self._runtime, task.id))

    def confirm_resume(self, request: Request) -> Response:
        task = self._snapshot(request)
        return self._form(request, "resume.html", task=task, impact=impact.of_resume(self._runtime, task.id))

    def cancel(self, request: Request) -> Response:
        handle = self._vega.handle(requested_id(request))
        return redirect_to_task(request, handle.id, handle.cancel())

    def resume(self, request: Request) -> Response:
        earlier = self._vega.handle(requested_id(request))
        run = earlier.resume()
        return redirect_to_task(request, run.id, "replayed" if run.id == earlier.id else "resumed")
