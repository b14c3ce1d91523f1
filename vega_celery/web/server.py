"""The dashboard's routes, for mounting or for serving alone."""

import socket
from collections.abc import Iterable

import uvicorn
from sqlalchemy.exc import SQLAlchemyError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from vega_celery.app.vega import Vega
from vega_celery.lifecycle.errors import SetupError, VegaError
from vega_celery.web import guard
from vega_celery.web.pages.actions import ActionPages
from vega_celery.web.pages.bulk import BulkPages
from vega_celery.web.pages.lists import ListPages
from vega_celery.web.pages.logs import LogPages
from vega_celery.web.pages.problems import problem
from vega_celery.web.pages.promises import PromisePages
from vega_celery.web.pages.queues import QueuePages
from vega_celery.web.pages.task import TaskPages
from vega_celery.web.tokens import Token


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


def standalone(vega: Vega, token: str | None = None, names: Iterable[str] = (), is_local: bool = False) -> ASGIApp:
    """The app that `vega web` serves. With a token, it also answers under the machine's name and any IP address.

    With `is_local` it does not, and `/metrics` needs no token.
    """
    if token is None or is_local:
        knows_host = guard.host_check([*guard.LOOPBACK_NAMES, *names])
    else:
        knows_host = guard.host_check([*guard.LOOPBACK_NAMES, socket.gethostname(), *names], any_address=True)
    return guard.Guard(_routes(vega), None, knows_host, None if token is None else Token(token, is_local))


def run(app: ASGIApp, listener: socket.socket) -> None:
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _routes(vega: Vega) -> Starlette:
    groups = (ListPages, TaskPages, LogPages, ActionPages, BulkPages, PromisePages, QueuePages)
    routes = [route for pages in groups for route in pages(vega).routes()]
    static = Mount("/static", StaticFiles(packages=[("vega_celery.web", "static")]))
    handlers = dict.fromkeys([HTTPException, VegaError, SQLAlchemyError], problem)
    return Starlette(routes=[*routes, static], exception_handlers=handlers)
