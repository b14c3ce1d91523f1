"""Databases as people run them work, or are refused at first use with the cure."""

import random
import sqlite3
import sys
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import create_engine, event, make_url, text
from starlette.testclient import TestClient

from tests.conftest import open_site, require
from tests.support import PATIENCE, by_hand, commands, reaches, servers, task, vega
from tests.support.postgres import changed, does_all_kinds_of_work, on_postgres, set_default, through
from tests.support.stock import echo
from vega_celery import SetupError
from vega_celery.store.database import Database
from vega_celery.store.reads import stream
from vega_celery.web import server

ONE = text("SELECT 1")
on_sqlite = pytest.mark.parametrize("bare", ["sqlite"], indirect=True)


@task
def hands_over(task_id):
    return vega.handle(task_id)


@on_postgres
@pytest.mark.parametrize(
    ("level", "way"), [("serializable", "direct"), ("serializable", "pgbouncer"), ("repeatable read", "pgbouncer")]
)
def test_a_stricter_default_isolation_changes_nothing(bare, level, way):
    set_default(bare.url, f"default_transaction_isolation = '{level}'")
    with through(way, bare) as url:
        bare.configure(vega_database_url=url)
        assert bare.sql("SHOW transaction_isolation") == [("read committed",)]
        worker = bare.start_worker(concurrency=3)
        does_all_kinds_of_work()
        engine = bare.engine(connect_args={"prepare_threshold": None})
        with engine.begin() as connection, vega.transaction(connection):
            assert connection.scalar(text("SHOW transaction_isolation")) == level
            staged = echo.delay("staged")
        engine.dispose()
        assert staged.get(PATIENCE) == "staged"
        worker.kill()
        assert "serialize" not in worker.logs()


@pytest.fixture(scope="module")
def pair():
    """A primary and its hot standby."""
    require("initdb")
    with closing(servers.Postgres()) as primary, closing(servers.Standby(primary.start())) as standby:
        yield primary, standby.start()


@pytest.fixture
def replicated(pair, request, tmp_path):
    primary, standby = pair
    with open_site(request, tmp_path, "postgres", primary.create()) as site:
        site.standby, site.copy = standby, changed(site.url, port=standby.port)
        site.vega.migrate()
        yield site


def test_readers_and_the_dashboard_work_on_a_hot_standby(replicated):
    site = replicated
    set_default(site.url, "default_transaction_isolation = 'serializable'")
    join = vega.wait_all([echo.s(1), echo.s(2).set(key="k")])
    site.standby.catch_up()
    site.configure(vega_database_url=site.copy)
    for command in (["ls"], ["tree"], ["check"], ["events"], *([name, join.id] for name in ("show", "why", "tree"))):
        commands.run(site, *command)
    assert join.id in {event.task_id for event in vega.subscribe(follow=False)}
    with TestClient(server.standalone(site.vega, None, ["testserver"])) as browser:
        pages = [browser.get(address) for address in ("/", f"/tasks/{join.id}", "/metrics")]
    assert [page.status_code for page in pages] == [200] * 3


def test_the_event_stream_skips_nothing_on_a_hot_standby(replicated):
    site = replicated
    note = "INSERT INTO vega_events (task_id, what, attempt, at) VALUES (%s, 'idle', 0, 0)"
    with psycopg.connect(site.url) as early, psycopg.connect(site.url) as late, closing(Database(site.copy)) as copy:
        reader = stream.Reader(copy, stream.Cursor())

        def read():
            site.standby.catch_up()
            return [event.task_id for event in reader.read()]

        early.execute("SELECT txid_current()")
        late.execute(note, ["late"])
        early.execute(note, ["early"])
        early.commit()
        assert [read(), read(), read()] == [["early"], [], []]
        late.commit()
        assert read() == ["late"]
        late.execute(note, ["undone"])
        late.rollback()
        late.execute(note, ["last"])
        late.commit()
        assert [read(), read(), read(), reader.cursor.gaps] == [["last"], [], [], ()]


def test_a_writer_on_a_hot_standby_is_refused(replicated):
    replicated.standby.catch_up()
    replicated.configure(vega_database_url=replicated.copy)
    for options in ({}, {"key": "k"}):
        with pytest.raises(SetupError, match="name the primary"):
            echo.apply_async(**options)
    with pytest.raises(SetupError, match="name the primary"):
        vega.runtime.database.require_writable()


@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1:{down},127.0.0.1:{standby},127.0.0.1:{primary}/{name}",
        "127.0.0.1:{standby},127.0.0.1:{primary}/{name}?target_session_attrs=read-write",
        "/{name}?host=127.0.0.1,127.0.0.1&port={standby},{primary}",
        "/{name}?host=127.0.0.1,127.0.0.1&port={primary}",
    ],
)
def test_a_url_with_several_hosts_finds_the_primary(replicated, form):
    url = make_url(replicated.url)
    replicated.standby.catch_up()
    ports = {"down": servers.free_port(), "standby": replicated.standby.port, "primary": url.port}
    replicated.configure(vega_database_url="postgresql://vega:hun,ter2@" + form.format(name=url.database, **ports))
    assert echo.delay().snapshot().state == "queued"
    assert "ter2" not in str(vega.runtime.database)


def test_several_hosts_may_be_addresses_or_sockets_with_no_port():
    query = Database("postgresql://shop@[::1]:6432,%2Frun%2Fpostgresql,db/shop").url.query
    assert query == {"host": "::1,/run/postgresql,db", "port": "6432,,"}


@on_postgres
def test_an_engines_connect_hook_may_run_a_statement(bare):
    servers.Databases(bare.url).execute("CREATE SCHEMA shop")
    engine = bare.engine()
    event.listen(engine, "connect", lambda raw, _: raw.execute("SET search_path = shop"))
    with closing(Database(engine)) as database:
        assert database.all(text("SELECT schemaname FROM pg_tables WHERE tablename = 'vega_tasks'")) == [("shop",)]


@pytest.fixture
def encoded(databases, request, tmp_path):
    name = f"vega_{request.param.lower()}_{random.getrandbits(64)}"
    databases.execute(f"CREATE DATABASE {name} ENCODING '{request.param}' LOCALE 'C' TEMPLATE template0")
    with open_site(request, tmp_path, "postgres", url := changed(databases.url, database=name)) as site:
        yield site
    databases.drop(url)


@pytest.mark.parametrize("encoded", ["SQL_ASCII"], indirect=True)
def test_sql_ascii_holds_any_text(encoded):
    encoded.start_worker(concurrency=2)
    does_all_kinds_of_work()


@pytest.mark.parametrize("encoded", ["LATIN1"], indirect=True)
def test_no_store_is_made_in_latin1(encoded):
    with pytest.raises(SetupError, match=r"LATIN1.*ENCODING 'UTF8'"):
        echo.delay()


@on_postgres
def test_a_client_encoding_that_cannot_hold_an_id_is_not_used(bare):
    bare.configure(vega_database_url=f"{bare.url}?client_encoding=LATIN1")
    assert echo.apply_async(task_id="订单").snapshot().id == "订单"


@on_postgres
def test_postgresql_before_12_is_refused(bare, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"PostgreSQL 11 is too old.* 12 or later"):
        patch.setattr(psycopg.ConnectionInfo, "server_version", 11_00_22)
        echo.delay()


@on_sqlite
def test_sqlite_before_3_35_is_refused(bare, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SetupError, match=r"SQLite 3.34.1 is too old.* 3.35 or later"):
        patch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
        echo.delay()


@on_sqlite
@pytest.mark.parametrize(
    "name", ["file:a store.db?uri=true&cache=shared", "a store.db?uri=true", "a store.db?uri=false"]
)
def test_a_sqlite_uri_names_one_file_from_any_folder(bare, monkeypatch, name):
    monkeypatch.chdir(bare.folder)
    bare.configure(vega_database_url=f"sqlite:///{name}")
    handle = echo.delay()
    assert handle.id[:6] in commands.run(bare, "ls")
    monkeypatch.chdir("probe")
    vega.runtime.database.close()
    assert handle.snapshot().state == "queued"
    assert (bare.folder / "a store.db").exists()


@pytest.mark.parametrize(
    ("name", "said"),
    [("file::memory:?uri=true", "in-memory"), ("file:a?uri=true&nolock=1", "nolock"), ("file:no/a?uri=true", "folder")],
)
def test_a_sqlite_uri_that_workers_cannot_share_is_refused(tmp_path, monkeypatch, name, said):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=said):
        Database(f"sqlite:///{name}").all(ONE)


@on_sqlite
@pytest.mark.skipif(sys.version_info < (3, 12), reason="sqlite3 has no `autocommit` yet")
def test_a_sqlite_engine_with_autocommit_off_works(bare):
    url = bare.url
    engine = create_engine(url, connect_args={"autocommit": False})
    bare.configure(vega_database_url=engine)
    with engine.begin() as connection, vega.transaction(connection):
        kept = echo.delay()
    with engine.connect() as connection, vega.transaction(connection):
        echo.delay()
    plain = echo.delay()
    engine.dispose()
    bare.configure(vega_database_url=url)
    assert {found.id for found in vega.find()} == {kept.id, plain.id}


def chinese(length=512):
    """Random, since PostgreSQL compresses what it indexes."""
    return "".join(chr(random.randrange(0x4E00, 0x9FA5)) for _ in range(length))


def test_two_ids_that_are_too_long_together_work_or_are_refused_at_the_call(bare):
    bare.start_worker(concurrency=2)
    first = echo.apply_async([1], task_id=chinese(), key=chinese(), queue=chinese())
    engine = bare.engine()

    def staged():
        with engine.begin() as connection, vega.transaction(connection):
            return echo.apply_async(task_id=chinese(), after=first)

    for call in (
        lambda: echo.apply_async(task_id=chinese(), after=first),
        lambda: vega.wait_all([first], task_id=chinese()),
        staged,
    ):
        if bare.is_postgres:
            with pytest.raises(ValueError, match="shorter task_id"):
                call()
        else:
            call()
    engine.dispose()
    assert echo.apply_async(task_id=chinese(350), after=first).snapshot().state == "parked:deps"
    returning = reaches(hands_over.apply_async([first.id], task_id=chinese()), "error", "parked:deps")
    assert "shorter task_id" in str(returning.error) if bare.is_postgres else returning.state == "parked:deps"


@pytest.mark.parametrize("waits_for_it", [{"key": "order"}, {"compensate": "echo"}], ids=list)
def test_long_ids_never_make_a_cancel_fail(bare, waits_for_it):
    by_hand.report_for_duty()
    options = {name: echo.s() if name == "compensate" else value for name, value in waits_for_it.items()}
    branch_id = chinese()
    try:
        join = vega.wait_all([echo.s().set(task_id=branch_id)], task_id=chinese(), **options)
    except ValueError as refusal:
        assert bare.is_postgres and "shorter task_id" in str(refusal)
    else:
        by_hand.claim(vega.handle(branch_id))
        assert join.cancel() == "cancelled"
