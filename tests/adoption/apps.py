"""Sites with a result backend, and sites whose app is built some other way than the usual one."""

from contextlib import contextmanager
from functools import partial

from celery.result import AsyncResult

from tests.adoption import steps
from tests.conftest import open_site
from tests.support import current, until


@contextmanager
def site_with_backend(request, folder, **conf):
    """PostgreSQL, with Redis as the broker and the result backend."""
    with open_site(request, folder, "postgres") as site:
        site.modules.append(steps.__name__)
        site.configure(**{"result_backend": site.conf["broker_url"], **conf})
        yield site


@contextmanager
def app_built_by(site, build):
    """Gives the site the app `build(conf)`, which need have no Vega. Yields the prelude that does so in a worker."""
    _swap_app(build)
    try:
        yield partial(_swap_app, build)
    finally:
        if not hasattr(site.app, "vega"):
            site._close_app()


def _swap_app(build):
    site = current.site
    site._close_app()
    site._app = build(site.conf)
    site.activate()


def in_backend(result):
    """What code that knows nothing of the store sees of the task."""
    return AsyncResult(result.id, app=current.site.app)


def backend_reaches(result, state):
    until(lambda: in_backend(result).state == state, lambda: f"{state} in the backend: {in_backend(result).state}")
    return in_backend(result)


def unsettled(site):
    """The rows that have yet to end, or whose end Celery has yet to be told."""
    return site.sql("SELECT id, name, state FROM vega_tasks WHERE finished_at IS NULL OR report_at IS NOT NULL")


def comes_to_rest(site):
    until(lambda: not unsettled(site), lambda: f"these to end and be reported: {unsettled(site)}")


def steps_of(result):
    """The results of a chain's steps, first to last."""
    return [*steps_of(result.parent), result] if result.parent else [result]
