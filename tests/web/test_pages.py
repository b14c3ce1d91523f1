"""What the pages show, and who may see and act. The test itself plays the worker."""

import base64
import subprocess
import sys

import httpx
import pytest
from celery import Celery
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from tests.support import by_hand, until
from tests.support.commands import VEGA, child, refusal
from tests.support.servers import free_port
from tests.support.stock import echo
from tests.web.conftest import Page, client_of, form_of
from vega_celery import Vega
from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import codec
from vega_celery.settle.attempts import Ending, How
from vega_celery.store.reads import search
from vega_celery.web import dashboard, server
from vega_celery.worker import running

TOKEN = "a token for this test"
on_sqlite = pytest.mark.parametrize("bare", ["sqlite"], indirect=True)


def test_runs_are_searched_filtered_and_counted(bare):
    by_hand.report_for_duty()
    bare.sql("""UPDATE vega_workers SET queues = '["celery"]'""")
    order = echo.apply_async(label="Order 42 für 100%")
    below = echo.apply_async(parent=order, queue="mail", label="receipt")
    holder, waiter = (echo.apply_async(key="sync", label=it, task_id=it) for it in ("holder", "waiter"))
    by_hand.fail(by_hand.claim(below))
    client = client_of(bare)

    def found(**query):
        return Page(client.get("/", params=query)).rows

    assert found() == [waiter.id, holder.id, order.id]
    assert found(q=" order 42 fü") == found(q="%") == found(q=order.id[:8]) == [order.id]
    assert found(q="receipt") == found(state="Failed", all=1) == found(queue="mail", all=1) == [below.id]
    assert found(parent=order.id) == [below.id]
    assert found(q="sync") == found(key="sync") == [waiter.id, holder.id]
    assert found(before=4, since="1h") == [holder.id, order.id]
    assert found(q="_") == found(since="0") == []
    text = Page(client.get("/")).text
    assert "celery 1 worker Pause… ◐ 1 parked:coordinator ○ 2 queued mail no live worker Pause… ✗ 1 error" in text
    assert "Live workers 1 by-hand" in text
    assert "sync 1 waiting held by stock.echo holder ○ queued next stock.echo waiter" in text
    for query, words in ({"state": "sleepy"}, "unknown state"), ({"since": "x"}, "duration"), ({"q": "\0"}, "search"):
        assert words in Page(client.get("/", params=query), 400).text
    assert "unknown task 'nobody'" in Page(client.get("/tasks/nobody"), 404).text


def test_a_large_store_is_listed_before_it_has_been_counted(bare):
    old, new, client = echo.delay(), echo.delay(), client_of(bare)
    bare.sql("UPDATE vega_tasks SET seq = 5000000000 WHERE id = :id", id=new.id)
    page = Page(client.get("/"))
    assert page.rows == [new.id, old.id] and "… ○ queued" in page.text
    until(lambda: "2 ○ queued" in Page(client.get("/")).text)


def test_a_wide_join_folds_and_its_fold_leads_to_every_branch(bare, monkeypatch):
    monkeypatch.setattr(search, "_NEAR", 30)
    monkeypatch.setattr(search, "_BLOCK", 8)
    join, client = bare.vega.map(echo, range(120)), client_of(bare)
    page = Page(client.get(f"/tasks/{join.id[:8]}"))
    assert len(page.rows) == 4 and "118 more ○ 118 queued" in page.text
    address, seen = next(link for link in page.links if "state=queued" in link), []
    while address:
        page = Page(client.get(address))
        seen += page.rows
        address = next((link for link in page.links if "before=" in link), None)
        assert "Tasks 120" in page.text
    assert seen[::-1] == [node.snapshot.id for node in join.tree().children]
    back = []
    while address := next((link for link in page.links if "after=" in link), None):
        page = Page(client.get(address))
        back.append(page.rows)
    assert back == [seen[50:100], seen[:50]]


def test_users_text_stays_text(bare):
    odd = '"><blink onclick=x>{{7*7}}\x1b[2J\u202e'
    failed = echo.apply_async(label=odd + "\0\ud800", meta={odd: odd}, task_id=f"../a/{odd}?#\n")
    error = codec.encode_error(ValueError(odd), "json")
    running.commit(bare.vega.runtime, by_hand.claim(failed), Ending(How.RAISED, error))
    by_hand.succeed(by_hand.claim(echo.delay()), odd)
    bare.vega.wait_all({odd: echo.s().set(key=odd), "other": echo.s().set(key=odd)})
    client = client_of(bare)
    runs = Page(client.get("/?all=1"))
    pages = [Page(client.get(link)) for link in set(runs.links) if link.startswith("/tasks/")]
    actions = {link for page in pages for link in page.links if link.startswith(("/cancel", "/resume"))}
    assert len(pages) == 5 and len(actions) == 4
    for page in (runs, Page(client.get("/", params={"q": odd})), *pages, *(Page(client.get(it)) for it in actions)):
        assert not {"blink", "onclick"} & page.tags and not {"\x1b", "\u202e", "\0"} & set(page.html)
        assert all(link.startswith(("/", "#")) for link in page.links)
    assert all('"><blink onclick=x>{{7*7}}' in page.text for page in (runs, *pages))
    (resume,) = (link for link in actions if link.startswith("/resume"))
    Page(client.post(resume, data=form_of(client, resume)))
    assert failed.snapshot().resumed_as is not None


def test_a_failed_task_shows_its_traceback_and_no_arguments_unless_the_app_does(bare):
    def text(handle):
        return Page(client_of(bare).get(f"/tasks/{handle.id}")).text

    hidden = echo.delay("card 4242")
    try:
        int("many")
    except ValueError as error:
        ending = Ending(How.RAISED, codec.encode_error(error, "json"))
    running.commit(bare.vega.runtime, by_hand.claim(hidden), ending)
    assert "Traceback (most recent call last)" in text(hidden) and "card 4242" not in text(hidden)
    bare.configure(vega_show_arguments=True)
    shown = echo.delay("card 4242")
    assert "card 4242" in text(shown)
    bare.configure(vega_show_arguments=False)
    assert "card 4242" not in text(shown)


def test_a_confirmation_counts_what_the_action_then_touches(bare):
    by_hand.report_for_duty()
    join, client = bare.vega.wait_all([echo.s(it) for it in range(4)]), client_of(bare)
    done, busy, *_ = (bare.vega.handle(node.snapshot.id) for node in join.tree().children)
    echo.apply_async(after=join)
    by_hand.succeed(by_hand.claim(done))
    claim = by_hand.claim(busy)
    cancel, resume = f"/cancel/{join.id}", f"/resume/{join.id}"
    text = Page(client.get(cancel)).text
    assert all(words in text for words in ("Cancel 5 tasks", "1 running", "stock.echo (4) and vega.wait_all will be"))
    form = form_of(client, cancel)
    assert "only a failed or cancelled task" in Page(client.post(resume, data=form), 409).text

    assert "Cancelled, with whatever" in Page(client.post(cancel, data=form)).text
    assert len(bare.vega.find(state=["cancelled", "cancelling"])) == 5
    assert "nothing to cancel" in Page(client.get(cancel)).text
    assert "has not stopped" in Page(client.get(resume)).text
    by_hand.halt(claim)
    text = Page(client.get(resume)).text
    assert "stock.echo (3) will run again" in text and "stock.echo succeeded, and will be reused" in text
    assert "Resumed from" in Page(client.post(resume, data=form)).text
    assert len(bare.vega.find(state=["queued", "parked:deps"])) == 4
    assert "resumed already" in Page(client.get(resume)).text


@on_sqlite
def test_only_a_post_of_the_dashboards_own_form_acts(bare):
    handle, client = echo.delay(), client_of(bare)
    address = f"/cancel/{handle.id}"
    form = form_of(client, address)
    refused = [
        client.post(address),
        client.post(address, data={"csrf": "é" * 43}),
        client.post(address, data={**form, "padding": "x" * 70_000}),
        client.post(address, data=form, headers={"Origin": "http://localhost:81"}),
        client.post(address, data=form, headers={"Sec-Fetch-Site": "same-site"}),
        client_of(bare).post(address, data=form),
        client_of(bare).post(address, data={"csrf": ""}, headers={"Cookie": "vega_csrf="}),
    ]
    assert [it.status_code for it in refused] == [403] * 7
    assert "frame-ancestors 'none'" in client.get(address, params=form).headers["Content-Security-Policy"]
    assert handle.snapshot().state == "queued"
    Page(client.post(address, data=form, headers={"Origin": "http://localhost"}))
    assert handle.snapshot().state == "cancelled"


@on_sqlite
def test_a_host_name_that_is_not_its_own_is_refused(bare):
    def statuses(client, *hosts):
        return {client.get("/", headers={"Host": host}, auth=("", TOKEN)).status_code for host in hosts}

    assert statuses(client_of(bare), "localhost:8765", "127.0.0.1", "[::1]:80", "LOCALHOST") == {200}
    assert statuses(client_of(bare), "ops.test", "localhost.ops.test", "localhost:80@ops.test", "") == {400}
    named = client_of(bare, token=TOKEN, names=["ops.test"])
    assert statuses(named, "ops.test:443", "127.0.0.2") == {200} and statuses(named, "other.test") == {400}


@on_sqlite
def test_a_token_guards_every_address(bare):
    client = client_of(bare, token=TOKEN)
    for address in ("/", "/metrics", "/static/vega.css"):
        for wrong in ("", "Bearer ", f"Bearer {TOKEN}x", "Basic !", f"Basic {base64.b64encode(b'a:b').decode()}"):
            response = client.get(address, headers={"Authorization": wrong})
            assert (response.status_code, response.headers["WWW-Authenticate"][:5]) == (401, "Basic")
        assert client.get(address, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
        assert client.get(address, auth=("anyone", TOKEN)).status_code == 200


@on_sqlite
def test_mounted_it_serves_only_what_the_callback_allows(bare):
    async def reads_only(request):
        return request.method == "GET"

    def mounted(authorize, **options):
        return TestClient(Starlette(routes=[Mount("/ops/vega", dashboard(bare.vega, authorize=authorize, **options))]))

    with pytest.raises(SetupError, match="pass authorize="):
        dashboard(bare.vega)
    handle = echo.delay()
    address = f"/ops/vega/cancel/{handle.id}"
    assert mounted(lambda request: None).get("/ops/vega/metrics").status_code == 403
    assert mounted(reads_only, hosts=["ops.test"]).get(address).status_code == 400
    reader, staff = mounted(reads_only), mounted(lambda request: True)
    assert reader.post(address, data=form_of(reader, address)).status_code == 403
    assert handle.snapshot().state == "queued"
    page = Page(staff.post(address, data=form_of(staff, address)))
    assert handle.snapshot().state == "cancelled"
    for link in set(page.links) - {"#main"}:
        assert link.startswith("/ops/vega/") and staff.get(link).status_code == 200


def test_a_database_that_is_down_gives_503_and_no_password(caplog):
    vega = Vega(Celery("shop", set_as_current=False), f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/shop")
    client = TestClient(server.standalone(vega), "http://localhost")
    for address in ("/", "/tasks/x", "/metrics"):
        page = Page(client.get(address), 503)
        assert "database cannot be used" in page.text and "hunter2" not in page.html + caplog.text


@on_sqlite
def test_the_command_serves_on_loopback_and_refuses_more_without_a_token(bare):
    handle, web = echo.delay(), ("--database", bare.url, "web")
    # The database is missing too, so that nothing would listen even if the refusal did not come.
    nowhere = ("--database", f"{bare.url}.missing", "web")
    assert "with no token" in refusal(*nowhere, "--no-token", "--host", "0.0.0.0", VEGA_WEB_TOKEN=None)
    assert "with no token" in refusal(*nowhere, "--no-token", "--allow-host", "ops.test", VEGA_WEB_TOKEN="")
    assert "at least 16" in refusal(*nowhere, VEGA_WEB_TOKEN="short")
    with child(*VEGA, *web, "--port", "0", VEGA_WEB_TOKEN=TOKEN) as served:
        served.says("Ctrl-C")
        address = httpx.URL(served.said().split()[4])
        assert address.host == "127.0.0.1"
        with httpx.Client(base_url=address, trust_env=False, timeout=40) as client:
            assert client.get("/").status_code == client.get("/metrics").status_code == 401
            assert Page(client.get("/", auth=("", TOKEN))).rows == [handle.id]
        assert "already in use" in refusal(*web, "--port", str(address.port))
        served.process.send_signal(2)
        assert "Traceback" not in served.ends()


@on_sqlite
def test_with_no_token_set_only_the_printed_link_opens_the_dashboard(bare):
    handle, web = echo.delay(), (*VEGA, "--database", bare.url, "web", "--port", "0")
    with child(*web, terminal=True, COLUMNS="40") as served, child(*web, "--no-token") as open_to_all:
        served.says("Ctrl-C")
        link = httpx.URL(served.said().split()[4])
        with httpx.Client(base_url=link.copy_with(query=None), trust_env=False, timeout=40) as client:
            closed = ("/", "/?token=", "/?token=wrong", f"/tasks/{handle.id}", "/errors", "/metrics/../", "/metrics/")
            assert {client.get(it).status_code for it in closed} == {401}
            assert client.post(f"/cancel/{handle.id}", params=link.params).status_code == 401
            assert "vega_tasks" in client.get("/metrics").text
            assert client.get("/metrics", headers={"Host": "10.0.0.1"}).status_code == 400
            opened = client.get(link, follow_redirects=True)
            assert (Page(opened).rows, opened.url.query) == ([handle.id], b"")
            assert link.params["token"] not in str(client.cookies)
            Page(
                client.post(f"/cancel/{handle.id}", data=form_of(client, f"/cancel/{handle.id}"), follow_redirects=True)
            )
        assert handle.snapshot().state == "cancelled"
        open_to_all.says("Ctrl-C")
        assert Page(httpx.get(open_to_all.said().split()[4], trust_env=False, timeout=40)).rows == [handle.id]


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['jinja2'] = None; from vega_celery.cli import main; main(['demo', '--web'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.endswith("need jinja2: install the extra, vega-celery[web]")
