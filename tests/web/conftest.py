import re
import threading
from contextlib import closing, contextmanager
from html.parser import HTMLParser

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from tests.conftest import require
from tests.support import PATIENCE, servers, until
from vega_celery.cli.commands.web import LOOPBACK, listen
from vega_celery.web import server

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Page(HTMLParser):
    """A response's text as a reader sees it, with its tags and links."""

    def __init__(self, response, status=200):
        assert response.status_code == status, response.text
        super().__init__()
        self.html, self.tags, self.links, self.rows, self._pieces = response.text, set(), [], [], []
        self.feed(response.text)
        self.text = " ".join("".join(self._pieces).split())

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.tags |= {tag, *given}
        self.links += [given[name] for name in ("href", "src", "action") if name in given]
        self.rows += [given["data-key"]] if "data-row" in given else []

    def handle_endtag(self, tag):
        self._pieces.append(" " * (tag in ("p", "h2", "td", "dt", "dd", "li")))

    def handle_data(self, data):
        self._pieces.append(data)


def client_of(site, **options):
    return TestClient(server.standalone(site.vega, **options), "http://localhost")


def form_of(client, address):
    return {"csrf": re.search(r'name="csrf" value="([^"]+)"', client.get(address).text)[1]}


@contextmanager
def serving(app):
    with closing(listen(LOOPBACK, 0)) as listener:
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        running = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            until(lambda: running.started)
            yield address
        finally:
            running.should_exit = True
            thread.join()


@pytest.fixture
def address(site):
    with serving(server.standalone(site.vega)) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=servers.program("chromium"), args=OFFLINE)
        yield launched
        launched.close()


@contextmanager
def new_tab(browser, width=1280, may_fail_to_load=False):
    """A script's error, or anything the content policy blocks, fails the test.

    A page polls until it is closed, so its server must outlive it.
    """
    complaints = []
    with closing(browser.new_page(viewport={"width": width, "height": 800})) as page:
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        yield page
    assert [it for it in complaints if not (may_fail_to_load and it.startswith("Failed to load"))] == []


@pytest.fixture
def tab(browser, address):
    with new_tab(browser) as page:
        yield page
