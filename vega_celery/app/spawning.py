"""Gives a spawned pool process its Vega. It gets the app as a pickle, which holds the settings and nothing else."""

from functools import partial
from importlib import import_module
from typing import Any

from sqlalchemy import URL, Engine

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime.core import Runtime


def travel_with(vega: Any, made_in: str | None) -> None:
    """pickle asks the instance, so the app's class stays as it is."""
    app, source = vega.app, vega.runtime.source
    if source is not None and not isinstance(source, URL):
        # An engine or a function cannot be pickled. Importing the module that gave it makes it again.
        source = partial(_source_made_in, made_in, app.main, source.url if isinstance(source, Engine) else None)
    app.__reduce_ex__ = lambda protocol: (_restore, (type(vega), source, *app.__reduce__()[:2]))


def _restore(vega_class: Any, source: Any, make: Any, arguments: tuple[Any, ...]) -> Any:
    app = make(*arguments)
    if not hasattr(app, "vega"):
        vega_class(app, source)
    return app


def _source_made_in(module: str | None, main: str | None, url: URL | None) -> Any:
    if module is not None:
        import_module(module)
    for runtime in Runtime.all():
        source = runtime.source
        if runtime.app.main == main and source is not None and getattr(source, "func", None) is not _source_made_in:
            return source() if callable(source) else source
    if url is None:
        raise SetupError(
            f"a spawned pool process cannot find the database, since importing {module} makes no Vega: "
            "make it when the module is imported, or give it a URL"
        )
    return url
