"""A site whose worker and caller have an add-on. The test's own process never has one."""

import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.addons import packages
from tests.conftest import open_site
from tests.support.sites import Site
from tests.support.workers import processes


def _become_caller(folder, modules, conf, package):
    Site(folder, modules, conf).activate()
    packages.install(package)
    logging.basicConfig(filename=folder / "caller.log", force=True)
    package.create_customers()


@pytest.fixture(scope="module", params=[packages.Tenants, packages.Structlog, packages.Sentry])
def _site_with_addon(request, tmp_path_factory):
    package = request.param()
    with (
        open_site(request, tmp_path_factory.mktemp("addon"), package.backend) as site,
        ProcessPoolExecutor(1, processes) as caller,
    ):
        site.in_caller = lambda function, *args: caller.submit(function, *args).result()
        site.in_caller(_become_caller, site.folder, site.modules[1:], site.conf, package)
        site.start_worker(concurrency=3, prelude=partial(packages.install, package))
        yield site


@pytest.fixture
def site(_site_with_addon):
    """`site.in_caller(function)` runs a module-level function in the caller. No receiver of a signal may raise."""
    site, logs = _site_with_addon, sorted(_site_with_addon.folder.glob("*.log"))
    site.activate()
    before = {log: len(log.read_text()) for log in logs}
    yield site
    site.settle_down()
    said = [line for log in logs for line in log.read_text()[before[log] :].splitlines()]
    assert [line for line in said if "Signal handler" in line] == []
