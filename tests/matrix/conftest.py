"""A site for each pool on each broker, with the store on PostgreSQL."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

from tests.conftest import require
from tests.matrix import rabbitmq
from tests.support import servers, until
from tests.support.sites import Site, served_conf

PAIRS = [(broker, pool) for broker in ("redis", "rabbitmq") for pool in ("prefork", "threads", "solo", "gevent")]


class CommandLineWorker:
    """Started as users start it, since gevent must patch the process before anything else is imported."""

    def __init__(self, site):
        self._name = f"{site.pool}{len(site.workers)}"
        self._log = site.folder / f"{self._name}.log"
        options = ["--pool", site.pool, "--concurrency", "3", "--hostname", f"{self._name}@test", "--without-mingle"]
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
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, self.logs()
        return " ready." in self.logs()


@pytest.fixture(scope="session")
def rabbitmq_url():
    require("rabbitmq-server")
    with rabbitmq.virtual_host() as url:
        yield url


@pytest.fixture(
    scope="module",
    params=[pytest.param(pair, id="-".join(pair), marks=pytest.mark.xdist_group("-".join(pair))) for pair in PAIRS],
)
def _shared_site(request, tmp_path_factory, databases):
    broker, pool = request.param
    with ExitStack() as stack:
        stack.callback(databases.drop, database_url := databases.create())
        if broker == "redis":
            require("redis-server")
            broker_url = stack.enter_context(closing(servers.Redis())).start().url
        else:
            broker_url = request.getfixturevalue("rabbitmq_url")
        conf = {**served_conf(database_url, broker_url), "vega_lease_seconds": 2, "task_default_queue": pool}
        site = stack.enter_context(closing(Site(tmp_path_factory.mktemp(pool), [request.module.__name__], conf)))
        site.pool = pool
        site.activate()
        CommandLineWorker(site)
        yield site
