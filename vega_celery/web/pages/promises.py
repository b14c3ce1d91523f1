"""Deciding a promise."""

from kombu.exceptions import EncodeError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.calls.promises import Promise
from vega_celery.inspection import parsing
from vega_celery.lifecycle.errors import PromiseRejected
from vega_celery.store.reads import causes
from vega_celery.web import guard
from vega_celery.web.pages.base import Pages, redirect_to_task, requested_id


class PromisePages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/resolve/{id:path}", self.confirm_resolve),
            Route("/resolve/{id:path}", self.resolve, methods=["POST"]),
            Route("/reject/{id:path}", self.confirm_reject),
            Route("/reject/{id:path}", self.reject, methods=["POST"]),
        ]

    def confirm_resolve(self, request: Request) -> Response:
        return self._decision_form(request, "resolve")

    def confirm_reject(self, request: Request) -> Response:
        return self._decision_form(request, "reject")

    def resolve(self, request: Request) -> Response:
        promise = self._promise(requested_id(request))
        typed = guard.form_field(request, "text")
        try:
            has_decided = promise.resolve(parsing.json_value(typed) if typed.strip() else None)
        except (ValueError, EncodeError) as error:
            return self._decision_form(request, "resolve", typed, str(error))
        return redirect_to_task(request, promise.id, "decided" if has_decided else "decided-before")

    def reject(self, request: Request) -> Response:
        promise = self._promise(requested_id(request))
        has_decided = promise.reject(PromiseRejected(guard.form_field(request, "text").replace("\r\n", "\n")))
        return redirect_to_task(request, promise.id, "decided" if has_decided else "decided-before")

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
