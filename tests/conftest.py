"""Sites for tests. Each fixture runs its test twice: on SQLite with the embedded broker, and on PostgreSQL with Redis.

A test module's `CONF` is added to the settings of its sites, and its `WORKER` to the shared worker's arguments.
Its `MODULES` name other modules that define tasks for it.

With `site` and `bare`, a test fails if upkeep had to rescue a task. One that causes faults says so with
`@pytest.mark.faults`, and a module with `pytestmark = pytest.mark.faults`.
"""

import gc
import os
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support import servers
from tests.support.sites import Site, embedded_conf, served_conf

BACKENDS = ["sqlite", "postgres"]
POSTGRES_URL, REDIS_URL = os.environ.get("VEGA_TEST_POSTGRES_URL"), os.environ.get("VEGA_TEST_REDIS_URL")
WITH_FAULTS = {"faults", "chaos", "upgrade"}


def pytest_configure(config):
    config.addinivalue_line("markers", "faults: the test causes faults, so upkeep may have to rescue its tasks")


def pytest_collection_finish():
    gc.freeze()  # or each full collection, and each closing of an app, walks all the tests and their imports


def declares_faults(request):
    return request.path.parent.name in WITH_FAULTS or request.node.get_closest_marker("faults") is not None


def require(program):
    if servers.program(program) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} is not installed")


@pytest.fixture(scope="session")
def databases():
    if POSTGRES_URL:
        yield servers.Databases(POSTGRES_URL)
        return
    require("initdb")
    with closing(servers.Postgres()) as server:
        yield server.start()


@contextmanager
def open_site(request, folder, backend, database_url=None):
    with ExitStack() as stack:
        redis = None
        if backend == "sqlite":
            conf = embedded_conf(folder)
        else:
            if database_url is None:
                databases = request.getfixturevalue("databases")
                database_url = databases.create()
                stack.callback(databases.drop, database_url)
            if not REDIS_URL or "own_servers" in request.fixturenames:
                require("redis-server")
                redis = stack.enter_context(closing(servers.Redis())).start()
            conf = served_conf(database_url, redis.url if redis else REDIS_URL, shared_redis=redis is None)
        modules = [request.module.__name__, *getattr(request.module, "MODULES", ())]
        site = Site(folder, modules, {**conf, **getattr(request.module, "CONF", {})})
        site.redis = redis
        stack.enter_context(closing(site)).activate()
        yield site


@pytest.fixture(scope="module", params=BACKENDS)
def _shared_site(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("site"), request.param) as site:
        site.start_worker(*getattr(request.module, "WORKER", ()), concurrency=8)
        yield site


@pytest.fixture
def site(request, _shared_site):
    """The module's site, with one worker of eight processes. The store is checked after each test."""
    _shared_site.activate()
    yield _shared_site
    _shared_site.settle_down()
    rescues = [] if declares_faults(request) else _shared_site.rescues()
    if rescues or request.node.get_closest_marker("faults"):
        _shared_site.excuse()
    assert rescues == []


@pytest.fixture(params=BACKENDS)
def bare(request, tmp_path):
    """A new site with no worker. The store is checked after the test, unless it sets `is_damaged`."""
    with open_site(request, tmp_path, request.param) as site:
        site.is_damaged = False
        yield site
        assert site.is_damaged or site.vega.check() == []
        assert declares_faults(request) or site.rescues() == []


@pytest.fixture
def own_servers(request, tmp_path):
    """A new site whose `postgres` and `redis` were started for it alone, so the test may stop them."""
    require("initdb")
    with (
        closing(servers.Postgres()) as postgres,
        open_site(request, tmp_path, "postgres", postgres.start().url) as site,
    ):
        site.postgres = postgres
        yield site
        assert site.vega.check() == []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed:
        for site in (value for value in getattr(item, "funcargs", {}).values() if isinstance(value, Site)):
            report.sections += [(f"worker {it.name()}", it.logs()[-6000:]) for it in site.workers]
    return report
