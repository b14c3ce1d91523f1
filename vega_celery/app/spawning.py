"""Gives a spawned pool process its Vega. Such a process gets the app as a pickle, which holds only the settings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from celery import Celery
from sqlalchemy import URL, Engine

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime.core import Runtime


def travel_with(vega: Any, made_in: str | None) -> None:
    """Makes the app's pickle restore the Vega too. `made_in` is the module that created the Vega."""
    app = vega.app
    source = vega.runtime.source
    if source is not None and not isinstance(source, URL):
        # An engine or a function cannot be pickled. The pool process gets its own by importing that module.
        url = source.url if isinstance(source, Engine) else None
        source = partial(_source_made_in, made_in, app.main, url)
    # pickle looks this method up on the instance, so the app's class stays as it is.
    app.__reduce_ex__ = lambda protocol: (_restore, (type(vega), source, *app.__reduce__()[:2]))


def _restore(
    vega_class: Any, source: Any, make_app: Callable[..., Celery[Any]], arguments: tuple[Any, ...]
) -> Celery[Any]:
    app = make_app(*arguments)
    if not hasattr(app, "vega"):
        vega_class(app, source)
    return app


def _source_made_in(module: str | None, main: str | None, url: URL | None) -> Any:
    """The database of the Vega that importing `module` creates for the app named `main`, or else `url`."""
    if module is not None:
        import_module(module)
    for runtime in Runtime.all():
        source = runtime.source
        is_restored = getattr(source, "func", None) is _source_made_in
        if runtime.app.main == main and source is not None and not is_restored:
            return source() if callable(source) else source
    if url is None:
        raise SetupError(
            f"a spawned pool process cannot find the database, since importing {module} makes no Vega: "
            "make it when the module is imported, or give it a URL"
        )
    return url
