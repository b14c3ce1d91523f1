"""A proxy stops forwarding on the connections that are open, and new ones work."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import pytest
from sqlalchemy import create_engine, make_url, text

from tests.support import PATIENCE, path, probe, until, vega
from tests.support.postgres import changed, holding, on_postgres, someone_waits, through
from tests.support.proxy import Proxy
from tests.support.servers import Databases
from tests.support.stock import echo, gated, record
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.waiting import look_once
from vega_celery.store.connections import sessions, silence
from vega_celery.store.database import Database

pytestmark = on_postgres
ONE_RUN = ["idle", "queued", "running", "success"]
ONE = text("SELECT 1")
SILENT = "went silent"
PSYCOPG2 = pytest.mark.skipif(not find_spec("psycopg2"), reason="only the matrix installs psycopg2")
DRIVERS = ["psycopg", pytest.param("psycopg2", marks=PSYCOPG2)]


def proxied(url, stack):
    proxy = stack.enter_context(closing(Proxy(make_url(url).port)))
    return proxy, changed(url, port=proxy.port)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def aside(stack):
    """Runs a call in a thread, so that one that hangs fails the test."""
    pool = ThreadPoolExecutor(4)
    stack.callback(pool.shutdown, wait=False)
    return pool.submit


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture(params=["url", "engine", "pgbouncer"])
def store(request, bare, driver, stack):
    """A `Database` with a short lease, and the `proxy` that it is behind."""
    bare.vega.migrate()
    direct = bare.url
    url = stack.enter_context(through("pgbouncer" if request.param == "pgbouncer" else "direct", bare))
    proxy, url = proxied(changed(url, drivername=f"postgresql+{driver}"), stack)
    database = Database(create_engine(url) if request.param == "engine" else url, lease=1)
    database.proxy, database.direct = proxy, direct
    stack.callback(database.close)
    return database


def test_one_silent_connection_has_all_replaced(store, aside, caplog):
    def nested(depth):
        return store.run(lambda connection: nested(depth - 1) if depth else connection.scalar(ONE))

    nested(3)
    store.reserved().all(ONE)
    store.proxy.silence()
    assert aside(nested, 3).result(PATIENCE) == 1
    assert aside(store.reserved().all, ONE).result(PATIENCE) == [(1,)]
    assert caplog.text.count(SILENT) == 1


def test_a_silent_transaction_loses_its_locks_and_is_made_again(store, aside):
    tries = []

    def work(transaction):
        # So that only the watcher can end it.
        transaction.connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        transaction.connection.exec_driver_sql("INSERT INTO vega_revokes (task_id, at) VALUES ('once', 0)")
        tries.append(1)
        if len(tries) == 1:
            store.proxy.silence()

    aside(store.transact, work, [7]).result(PATIENCE)
    assert (len(tries), store.all(text("SELECT task_id FROM vega_revokes"))) == (2, [("once",)])


def test_silence_in_the_middle_of_a_large_request_is_noticed(store, aside):
    store.all(ONE)
    store.proxy.silence()
    assert aside(store.all, text("SELECT length(:text)"), text="x" * 20_000_000).result(PATIENCE) == [(20_000_000,)]


TRANSFERS = {
    "request": lambda store, size: store.all(text("SELECT length(:text)"), text="x" * size)[0][0],
    "reply": lambda store, size: len(store.all(text(f"SELECT repeat('x', {size})"))[0][0]),
}


@pytest.fixture
def by_socket(request, bare, driver, stack, monkeypatch):
    """A `Database` behind a `proxy` on a Unix socket, where no bytes are counted. The parameter is its lease."""
    monkeypatch.setattr(silence, "_LONGEST_PATIENCE", 0.3)
    bare.vega.migrate()
    folder = stack.enter_context(TemporaryDirectory())  # a socket's path must be short
    url = make_url(bare.url)
    proxy = stack.enter_context(closing(Proxy(url.port, f"{folder}/.s.PGSQL.5432")))
    url = url._replace(drivername=f"postgresql+{driver}", host=None, port=None).update_query_dict({"host": folder})
    database = stack.enter_context(closing(Database(url.render_as_string(False), lease=getattr(request, "param", 1))))
    database.proxy = proxy
    database.all(ONE)
    return database


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_a_transfer_that_stalls_on_a_unix_socket_is_made_again(by_socket, aside, transfer):
    by_socket.proxy.bytes_until_stall = 2_000_000
    assert aside(TRANSFERS[transfer], by_socket, 20_000_000).result(PATIENCE) == 20_000_000


@pytest.mark.parametrize("transfer", TRANSFERS)
def test_a_transfer_that_takes_leases_on_a_unix_socket_gets_through(by_socket, aside, transfer):
    by_socket.proxy.pause = 0.08
    assert aside(through_outage, partial(TRANSFERS[transfer], by_socket, 2_000_000)).result(PATIENCE) == 2_000_000


@pytest.mark.parametrize("by_socket", [PATIENCE], indirect=True)
def test_a_slow_upload_on_a_unix_socket_is_given_a_lease(by_socket, aside, caplog):
    by_socket.proxy.pause = 0.08
    assert aside(TRANSFERS["request"], by_socket, 2_000_000).result(PATIENCE) == 2_000_000
    assert SILENT not in caplog.text


def test_a_request_that_a_proxy_takes_whole_and_passes_on_late_gets_through(store, aside, monkeypatch):
    """Nothing tells this from silence, so the work gets longer each time that it is cut."""
    monkeypatch.setattr(silence, "_REPEAT_SECONDS", 1.4)  # less than one upload
    store.all(ONE)
    store.proxy.pause = 1.5
    twice = aside(through_outage, lambda: [TRANSFERS["request"](store, 20_000) for _ in range(2)])
    assert twice.result(PATIENCE) == [20_000] * 2


def test_an_upload_that_outlasts_the_limit_for_a_frozen_process_gets_through(bare, driver, stack, aside, monkeypatch):
    """PostgreSQL counts a transaction as idle until it has read a whole message."""
    monkeypatch.setattr(sessions, "_SHORTEST_FREEZE", 1)
    bare.vega.migrate()
    proxy, url = proxied(changed(bare.url, drivername=f"postgresql+{driver}"), stack)
    store = stack.enter_context(closing(Database(url, lease=1)))
    monkeypatch.setattr(silence.Watcher, "_look", lambda *_: None)
    store.all(ONE)
    proxy.pause = 1.5

    def upload(transaction):
        return transaction.connection.exec_driver_sql(f"SELECT length('{'x' * 20_000}')").scalar()

    assert aside(through_outage, partial(store.transact, upload)).result(PATIENCE) == 20_000


def test_a_long_statement_a_lock_wait_and_a_slow_client_are_not_cut(store, aside, caplog):
    def dawdle(transaction):
        someone_waits(store.direct, 1.5)
        return transaction.connection.scalar(ONE)

    store.all(ONE)
    with holding(store.direct, "LOCK TABLE vega_revokes"):
        calls = [aside(store.all, text("SELECT pg_sleep(1.5)")), aside(store.all, text("SELECT * FROM vega_revokes"))]
        assert store.transact(dawdle) == 1
    assert [len(call.result(PATIENCE)) for call in calls] == [1, 0]
    assert SILENT not in caplog.text


def test_silence_while_a_connection_is_set_up_is_noticed(store, aside):
    happened = store.proxy.silence_after(b"pg_backend_pid()")
    assert aside(until, lambda: _works(store)).result(PATIENCE)
    assert happened.is_set()


def _works(store):
    return look_once(lambda: store.all(ONE))


def test_an_engine_with_no_connect_timeout_does_not_wait_for_a_silent_login(bare, driver, stack, aside, monkeypatch):
    monkeypatch.setattr("vega_celery.store.connections.engines._CONNECT_SECONDS", 0.2)
    proxy, url = proxied(changed(bare.url, drivername=f"postgresql+{driver}"), stack)
    store = stack.enter_context(closing(Database(create_engine(url))))
    happened = proxy.silence_after(make_url(url).database.encode())
    assert aside(until, lambda: _works(store)).result(PATIENCE)
    assert happened.is_set()


GREEN = """
from gevent import monkey
monkey.patch_all()
import sys
from sqlalchemy import text
from vega_celery.runtime.waiting import look_once
from vega_celery.store.database import Database
print(Database(sys.argv[1], lease=1).all(text("SELECT 'hush'")))
"""


def test_silence_is_noticed_under_gevent(bare, driver, stack):
    bare.vega.migrate()
    proxy, url = proxied(changed(bare.url, drivername=f"postgresql+{driver}"), stack)
    proxy.silence_after(b"hush")
    ran = subprocess.run([sys.executable, "-c", GREEN, url], capture_output=True, text=True, timeout=PATIENCE)
    assert (ran.stdout.strip(), SILENT in ran.stderr, "Traceback" in ran.stderr) == ("[('hush',)]", True, False)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_replaces_its_connections_and_runs_each_task_once(bare, stack, pool):
    proxy, url = proxied(bare.url, stack)
    worker = bare.start_worker(concurrency=2, pool=pool, vega_database_url=url, vega_lease_seconds=8)
    running = gated.delay("running")
    probe.noted("running")
    assert echo.delay(0).get(PATIENCE) == 0
    proxy.silence()
    [(silent_at,)] = bare.sql("SELECT date_part('epoch', clock_timestamp())")
    later = [record.delay(number) for number in range(4)]
    probe.release("running")
    assert [handle.get(PATIENCE) for handle in (running, *later)] == ["running", 0, 1, 2, 3]
    until(lambda: bare.sql("SELECT 1 FROM vega_workers WHERE seen_at > :at", at=silent_at), "a heartbeat")
    assert [path(handle) for handle in (running, *later)] == [ONE_RUN] * 5
    assert sorted(probe.notes("record")) == [0, 1, 2, 3]
    worker.logged(SILENT)


@pytest.mark.parametrize("words", [b"SET state = 'running'", b"SET state = 'success'"])
def test_a_claim_or_an_outcome_whose_reply_is_lost_counts_once(bare, stack, words):
    proxy, url = proxied(bare.url, stack)
    worker = bare.start_worker(concurrency=1, vega_database_url=url, vega_lease_seconds=5)
    happened = proxy.silence_after(words)
    handle = record.delay("once")
    assert handle.get(PATIENCE) == "once"
    worker.logged(SILENT)
    assert echo.delay(1).get(PATIENCE) == 1
    assert (happened.is_set(), path(handle), probe.notes("record")) == (True, ONE_RUN, ["once"])


@pytest.mark.parametrize(("words", "options"), [(b"INSERT INTO vega_tasks", {}), (b"COMMIT\0", {"key": "k"})])
def test_a_start_whose_reply_is_lost_makes_one_task(bare, stack, aside, words, options):
    direct = bare.url
    proxy, url = proxied(direct, stack)
    bare.configure(vega_database_url=url, vega_lease_seconds=1)
    vega.migrate()
    vega.runtime.database.close()  # a statement that is prepared is not sent as text
    happened = proxy.silence_after(words)
    handle = aside(record.apply_async, ["once"], **options).result(PATIENCE)
    assert happened.is_set()
    assert (Databases(direct).execute("SELECT id FROM vega_tasks"), path(handle)) == ([(handle.id,)], ONE_RUN[:2])
    bare.configure(vega_database_url=direct)
