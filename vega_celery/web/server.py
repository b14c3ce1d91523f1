"""The dashboard's routes, for mounting or for serving alone."""

import socket
from collections.abc import Iterable

import uvicorn
from sqlalchemy.exc import SQLAlchemyError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from vega_celery.app.vega import Vega
from vega_celery.lifecycle.errors import SetupError, VegaError
from vega_celery.web import guard
from vega_celery.web.pages import Pages


def dashboard(vega: Vega, *, authorize: guard.Authorize | None = None, hosts: Iterable[str] | None = None) -> ASGIApp:
    """An app to mount under any path.

    `authorize`, a function or a coroutine function, gets each Starlette `Request` and says whether to serve it.
    Only POST changes anything. With `hosts`, any other name in `Host` is refused.
    """
    if not isinstance(vega, Vega):
        raise TypeError(f"dashboard takes a Vega first, not a {type(vega).__name__}")
    if not callable(authorize):
        raise SetupError(
            "a mounted dashboard can read and cancel every task: pass authorize=, a function of the request"
        )
    if isinstance(hosts, str):
        raise TypeError(f"hosts must be a list of names, not {hosts!r}")
    return guard.Guard(_routes(vega), authorize, knows_host=None if hosts is None else guard.host_check(hosts))


def standalone(vega: Vega, token: str | None = None, names: Iterable[str] = ()) -> ASGIApp:
    """The app that `vega web` serves. With a token, it also answers under the machine's name and any IP address."""
    if token is None:
        return guard.Guard(_routes(vega), authorize=None, knows_host=guard.host_check([*guard.LOOPBACK_NAMES, *names]))
    knows_host = guard.host_check([*guard.LOOPBACK_NAMES, socket.gethostname(), *names], any_address=True)
    return guard.Guard(_routes(vega), guard.token_check(token), knows_host, asks_for_token=True)


def run(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _routes(vega: Vega) -> Starlette:
    pages = Pages(vega)
    routes = [
        Route("/", pages.runs),
        Route("/tasks/{id:path}", pages.task),
        Route("/cancel/{id:path}", pages.confirm_cancel),
        Route("/cancel/{id:path}", pages.cancel, methods=["POST"]),
        Route("/resume/{id:path}", pages.confirm_resume),
        Route("/resume/{id:path}", pages.resume, methods=["POST"]),
        Route("/resolve/{id:path}", pages.confirm_resolve),
        Route("/resolve/{id:path}", pages.resolve, methods=["POST"]),
        Route("/reject/{id:path}", pages.confirm_reject),
        Route("/reject/{id:path}", pages.reject, methods=["POST"]),
        Route("/pause", pages.confirm_pause),
        Route("/pause", pages.pause, methods=["POST"]),
        Route("/unpause", pages.confirm_unpause),
        Route("/unpause", pages.unpause, methods=["POST"]),
        Route("/metrics", pages.metrics),
        Mount("/static", StaticFiles(packages=[("vega_celery.web", "static")])),
    ]
    handlers = dict.fromkeys([HTTPException, VegaError, SQLAlchemyError], pages.problem)
    return Starlette(routes=routes, exception_handlers=handlers)
