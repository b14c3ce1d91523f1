"""Other shapes of a module's shared site, and tasks that are tracked in both ways."""

from contextlib import ExitStack

import pytest

from tests.conftest import BACKENDS, open_site
from tests.support import app, faults, task

WITH_BACKEND = "result backend"
EVERY_STORE = [WITH_BACKEND, *BACKENDS]
BY_NAME = {"vega_track": ["legacy.*"]}

needs_backend = pytest.mark.parametrize("_shared_site", [WITH_BACKEND], indirect=True)


def instrumented_worker(site, stack):
    site.start_worker(concurrency=4, prelude=faults.instrument)


def no_worker(site, stack):
    pass


def shared_site(prepare=instrumented_worker, params=BACKENDS):
    """Assigned to a module's `_shared_site`, it is what `site` gives there. `WITH_BACKEND` is PostgreSQL and Redis."""

    @pytest.fixture(scope="module", params=params)
    def fixture(request, tmp_path_factory):
        database = "postgres" if request.param == WITH_BACKEND else request.param
        with open_site(request, tmp_path_factory.mktemp("site"), database) as site, ExitStack() as stack:
            if request.param == WITH_BACKEND:
                site.configure(result_backend=site.conf["broker_url"])
            prepare(site, stack)
            yield site

    return fixture


def in_both_ways(**options):
    """Defines the task twice, for `either`. The module's `CONF` needs `BY_NAME`."""

    def define(function):
        task(function, name=f"legacy.{function.__name__}", tracked=False, **options)
        task(function, name=f"decorated.{function.__name__}", **options)
        return function

    return define


def either(way, function):
    return app.tasks[f"{way}.{function.__name__}"]


each_way = pytest.mark.parametrize("way", ["legacy", "decorated"], ids=["vega_track", "vega.task"])
