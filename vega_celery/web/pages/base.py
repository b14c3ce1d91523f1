"""What every group of pages has."""

import os
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from vega_celery.app.vega import Vega
from vega_celery.inspection import lookup
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.web import guard, rendering
from vega_celery.web.rendering import Links


class Pages:
    def __init__(self, vega: Vega) -> None:
        self._vega = vega
        self._runtime = vega.runtime

    def _snapshot(self, request: Request) -> Snapshot:
        task_id = lookup.full_id(self._runtime, requested_id(request))
        found = lookup.snapshots(self._runtime, [task_id], brief=True)
        if not found:
            raise UnknownTask(task_id)
        return found[0]

    def _form(self, request: Request, template: str, **values: Any) -> Response:
        token = guard.form_token(request)
        return guard.with_form_cookie(request, self._page(request, template, csrf=token, **values), token)

    def _page(self, request: Request, template: str, **values: Any) -> Response:
        name = self._vega.app.main if self._runtime.has_broker else None
        store = name or os.path.basename(self._runtime.database.url.database or "")
        return rendering.page(request, template, store=store, **values)


def requested_id(request: Request) -> str:
    """The id in the path or, for an id that cannot go in a path, in the query."""
    return request.path_params["id"] or request.query_params.get("id", "")


def redirect_to_task(request: Request, task_id: str, outcome: str) -> Response:
    address = Links(request).task(task_id)
    separator = "&" if "?" in address else "?"
    return RedirectResponse(f"{address}{separator}did={outcome}", 303)
