from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.conftest import open_site
from tests.upgrade import released, work


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return released.install(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def released_site(request, installed, tmp_path_factory):
    """Opens a site with a `released` caller and a `released_worker`, on a store that only they have touched."""

    @contextmanager
    def opened(backend, *worker_arguments):
        with open_site(request, tmp_path_factory.mktemp("upgrade"), backend) as site, ExitStack() as stack:
            site.modules[1:] = [work.__name__]
            site.configure()
            site.released = stack.enter_context(closing(released.Released(installed, site, "caller")))
            site.released_worker = stack.enter_context(closing(released.Released(installed, site, "released")))
            assert site.released.call(work.create_store) == "0001"
            site.released_worker.serve(*worker_arguments)
            yield site

    return opened


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    worker = getattr(getattr(item, "funcargs", {}).get("site"), "released_worker", None)
    if report.failed and worker is not None:
        report.sections.append(("the released worker", worker.logs()[-6000:]))
    return report
