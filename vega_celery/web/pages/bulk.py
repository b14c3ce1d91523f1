"""Resuming or cancelling every match of a list.

One request works for a few seconds, and its page asks for the next. The address has all that is needed to go on.
"""

from dataclasses import replace
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from vega_celery.calls import bulk
from vega_celery.web import queries
from vega_celery.web.pages.base import Pages
from vega_celery.web.rendering import Links

_TRYING_SECONDS = 0.15
_COUNTING_SECONDS = 0.4
_ACTING_SECONDS = 5.0
_SWEEPS = {"resume": bulk.Resumes, "cancel": bulk.Cancels}
_MILLIONTHS = 1_000_000


class BulkPages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route(f"/{action}-all", partial(handler, action=action), methods=[method])
            for action in _SWEEPS
            for method, handler in (("GET", self.confirm), ("POST", self.act))
        ]

    def confirm(self, request: Request, action: str) -> Response:
        """After the action this page comes again, and tells what is left."""
        sweep = self._sweep(request, action, as_of=None).preview(_TRYING_SECONDS, _COUNTING_SECONDS)
        query = queries.of(request)
        as_of = int((sweep.wanted.as_of or 0) * _MILLIONTHS) + 1
        address = Links(request).to(f"{action}-all", **query, as_of=as_of, of=sweep.tally.done)
        done = _number(request, "done")
        return self._form(request, "bulk.html", action=action, query=query, sweep=sweep, address=address, done=done)

    def act(self, request: Request, action: str) -> Response:
        """It takes nothing that has been created, or has failed, since the confirmation."""
        as_of = _number(request, "as_of")
        sweep = self._sweep(request, action, as_of and as_of / _MILLIONTHS)
        sweep.position = _number(request, "after") or 0
        done = (_number(request, "done") or 0) + sweep.act(_ACTING_SECONDS).tally.done
        link = partial(Links(request).to, f"{action}-all", **queries.of(request), done=str(done))
        if sweep.position is None:
            return RedirectResponse(link(), 303)
        total = max(_number(request, "of") or 0, done)
        address = link(as_of=as_of, after=sweep.position, of=total)
        return self._form(request, "bulk_progress.html", action=action, address=address, done=done, total=total)

    def _sweep(self, request: Request, action: str, as_of: float | None) -> bulk.Sweep:
        wanted = queries.filter_of(queries.of(request))
        try:
            return _SWEEPS[action](self._runtime, replace(wanted, as_of=as_of))
        except bulk.NoFilter as error:
            raise HTTPException(400, str(error)) from None


def _number(request: Request, name: str) -> int | None:
    return queries.number(name, request.query_params.get(name, ""))
