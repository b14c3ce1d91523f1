"""A site for each pool on each broker, and sites that a test sets up itself. The store is on PostgreSQL."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest
from celery.app.defaults import DEFAULTS

from tests.conftest import require
from tests.matrix import rabbitmq, sqs
from tests.support import servers, until
from tests.support.sites import Site, served_conf
from tests.support.workers import kill_group

CAN_SPAWN = "worker_pool_start_method" in DEFAULTS
POOLS = ["prefork", "threads", "solo", "gevent", *(["spawn"] if CAN_SPAWN else [])]
PAIRS = [(broker, pool) for broker in ("redis", "rabbitmq", "sqs") for pool in POOLS]


class CommandLineWorker:
    """Started as users start it, since gevent must patch the process before anything else is imported."""

    def __init__(self, site, *arguments):
        self._name = f"{site.pool}{len(site.workers)}"
        self._log = site.folder / f"{self._name}.log"
        options = ["--pool", site.pool, "--concurrency", "3", "--hostname", f"{self._name}@test", "--without-mingle"]
        options += arguments
        described = json.dumps([str(site.folder), site.modules[1:], site.conf])
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "celery", "-A", "tests.matrix.app", "worker", "--loglevel", "INFO", *options],
                env={**os.environ, "VEGA_TEST_SITE": described, "C_FORCE_ROOT": "1"},
                cwd=Path(__file__).parents[2],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        site.workers.append(self)
        until(self._is_ready, self.logs)

    def name(self):
        return self._name

    def logs(self):
        return self._log.read_text(errors="replace")

    def teardown(self):
        kill_group(self._process)

    def _is_ready(self):
        assert self._process.poll() is None, self.logs()
        return " ready." in self.logs()


@pytest.fixture(scope="session")
def rabbitmq_url():
    with rabbitmq.own_server() as server:
        yield server.url


@pytest.fixture(scope="session")
def moto():
    with pytest.MonkeyPatch.context() as patch, closing(sqs.Moto()) as server:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server.start()


@contextmanager
def site_on(broker, request, folder, **conf):
    """A site with no worker. Its default queue has a new name, since RabbitMQ and SQS outlast it."""
    with ExitStack() as stack:
        databases, redis = request.getfixturevalue("databases"), None
        stack.callback(databases.drop, database_url := databases.create())
        if broker == "redis":
            require("redis-server")
            redis = stack.enter_context(closing(servers.Redis())).start()
            served = served_conf(database_url, redis.url)
        elif broker == "sqs":
            served = served_conf(database_url, None) | sqs.conf(request.getfixturevalue("moto").port)
        else:
            url = request.getfixturevalue("rabbitmq_url") if broker == "rabbitmq" else broker
            served = served_conf(database_url, url)
        queue = f"q{uuid.uuid4().hex}"
        conf = {**served, "vega_lease_seconds": 2, "task_default_queue": queue, **conf}
        site = stack.enter_context(closing(Site(folder, [request.module.__name__], conf)))
        site.redis, site.queue, site.pool = redis, queue, "prefork"
        site.activate()
        yield site
        assert site.vega.check() == []


def _site_fixture(*brokers):
    @pytest.fixture(params=brokers)
    def fixture(request, tmp_path):
        with site_on(request.param, request, tmp_path) as site:
            yield site

    return fixture


on_redis, on_rabbitmq, on_sqs = _site_fixture("redis"), _site_fixture("rabbitmq"), _site_fixture("sqs")
on_both = _site_fixture("redis", "rabbitmq")


def together(*names, value):
    """A parameter whose tests run in one process, so that they share its fixture."""
    name = "-".join(names)
    return pytest.param(value, id=name, marks=pytest.mark.xdist_group(name))


@pytest.fixture(scope="module", params=[together(*pair, value=pair) for pair in PAIRS])
def _shared_site(request, tmp_path_factory):
    broker, pool = request.param
    # A spawned process imports the modules of the tasks, and none of those builds the site.
    conf = {"worker_pool_start_method": "spawn", "imports": ["tests.matrix.app"]} if pool == "spawn" else {}
    if broker == "sqs":
        # moto can take over a second to hand over a message that it no longer counts, which is half a short lease.
        conf["vega_lease_seconds"] = 5
    with site_on(broker, request, tmp_path_factory.mktemp(pool), **conf) as site:
        site.pool = "prefork" if pool == "spawn" else pool
        CommandLineWorker(site)
        yield site
