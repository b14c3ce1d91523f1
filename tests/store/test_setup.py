"""Where the database comes from, and when it is opened."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from celery import Celery
from sqlalchemy import NullPool, event, text

from tests.support import PATIENCE, path, probe, task, vega
from tests.support.stock import echo, record
from vega_celery import SetupError, Vega


def noop(*_):
    pass


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Makes a `Vega` with a task `noop`, in an empty folder and with no variable set."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VEGA_DATABASE_URL", raising=False)
    made = []

    def make(*database, **conf):
        app = Celery("own", broker="memory://", set_as_current=False)
        made.append(own := Vega(app, *database))
        own.noop = own.task(name="noop")(noop)
        app.conf.update(conf)
        return own

    yield make
    for own in made:
        if "database" in vars(own.runtime):
            own.runtime.database.close()


@task
def meets_its_twin():
    probe.note("twins", [os.getpid(), connection_id()])
    probe.noted("twins", 2)


def connection_id():
    database = vega.runtime.database
    return database.all(text("SELECT pg_backend_pid()"))[0][0] if database.is_postgres else None


def stores():
    return sorted(file.stem for file in Path().glob("*.sqlite3"))


@pytest.mark.parametrize("first", ["argument", "setting", "variable", "vega"])
def test_the_first_source_that_is_given_names_the_database(make, monkeypatch, first):
    order = ["argument", "setting", "variable", "vega"]
    urls = {name: f"sqlite:///{name}.sqlite3" for name in order[order.index(first) :]}
    if "variable" in urls:
        monkeypatch.setenv("VEGA_DATABASE_URL", urls["variable"])
    make(urls.get("argument"), vega_database_url=urls.get("setting")).noop.delay()
    assert stores() == [first]


def test_nothing_is_opened_before_first_use(make):
    calls = []
    own = make(lambda: calls.append(1) or "sqlite:///late.sqlite3")
    make("sqlite:///never.sqlite3").app.finalize()
    own.app.finalize()
    own.noop.s(1)
    assert (calls, stores()) == ([], [])
    own.noop.delay()
    own.noop.delay()
    assert (calls, stores()) == ([1], ["late"])


def test_a_relative_path_stays_put_when_the_folder_changes(make, tmp_path, monkeypatch):
    own = make("sqlite:///here.sqlite3")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    own.noop.delay()
    assert stores() == []
    assert (tmp_path / "here.sqlite3").exists()


@pytest.mark.parametrize("form", ["short url", "engine", "unpooled engine", "function"])
def test_every_form_of_a_database_reaches_the_same_store(bare, make, form):
    engine = bare.engine(**({"poolclass": NullPool} if form == "unpooled engine" else {}))
    given = {"short url": bare.url.replace("postgresql:", "postgres:"), "function": lambda: engine}.get(form, engine)
    handle = make(given).noop.apply_async(label="from afar")
    assert vega.handle(handle.id).cancel() == "cancelled"
    assert (handle.snapshot().label, handle.snapshot().state) == ("from afar", "cancelled")


def test_an_engine_keeps_its_hooks_and_its_transactions(bare, make):
    engine, connects = bare.engine(), []
    event.listen(engine, "connect", lambda *_: connects.append(1))
    make(engine).noop.delay()
    assert connects
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE orders (id integer)"))
    with engine.connect() as connection:
        connection.execute(text("INSERT INTO orders VALUES (1)"))
        connection.rollback()
    engine.dispose()
    assert bare.sql("SELECT id FROM orders") == []


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("mysql://shop:hunter2@localhost/shop", "mysql"),
        ("mssql+pyodbc://shop:hunter2@localhost/shop", "mssql"),
        ("redis://:hunter2@localhost", "redis"),
        ("postgresql+asyncpg://shop:hunter2@localhost/shop", "asyncpg"),
        ("sqlite://", "in-memory"),
        ("sqlite:///:memory:", "in-memory"),
        ("host=localhost password=hunter2", "must be a URL"),
    ],
)
def test_an_unusable_database_is_refused_by_name(make, url, named):
    for use in (lambda: make(url), lambda: make(vega_database_url=url).noop.delay()):
        with pytest.raises(SetupError, match=named) as raised:
            use()
        assert "hunter2" not in str(raised.value)
    assert stores() == []


def test_a_missing_driver_names_the_extra(make, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(SetupError, match=r"vega-celery\[postgres\]"):
        make(f"postgresql:///shop?host={tmp_path}").noop.delay()


def test_a_folder_that_does_not_exist_is_named(make):
    with pytest.raises(SetupError, match="mistyped"):
        make("sqlite:///mistyped/shop.sqlite3").noop.delay()


def test_the_app_comes_first():
    with pytest.raises(TypeError, match="Celery app"):
        Vega("sqlite:///shop.sqlite3")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vega_lease_seconds", 0),
        ("vega_lease_seconds", "long"),
        ("vega_max_recoveries", -1),
        ("vega_max_payload_bytes", "16MB"),
        ("vega_show_arguments", "false"),
        ("vega_auto_migrate", "no"),
        ("vega_schema", 5),
    ],
)
def test_a_wrong_setting_is_refused_by_name(make, name, value):
    with pytest.raises(SetupError, match=name):
        make(**{name: value}).noop.delay()
    assert stores() == []


@pytest.mark.faults
def test_a_worker_on_another_database_says_so_and_leaves_the_task(bare):
    bare.configure(vega_lease_seconds=2)
    wrong = bare.start_worker(concurrency=1, vega_database_url=f"sqlite:///{bare.folder}/other.sqlite3")
    handle = record.delay("ran")
    wrong.logged(f"Task {handle.id} is not run: it was written to another database")
    assert any("ERROR" in line and "other.sqlite3" in line for line in wrong.logs().splitlines())
    assert (probe.notes("record"), path(handle)) == ([], ["idle", "queued"])
    wrong.kill()
    bare.start_worker(concurrency=1)
    assert handle.get(PATIENCE) == "ran"


def test_a_worker_with_an_unusable_database_stops_and_says_why(bare):
    worker = bare.start_worker(concurrency=1, wait=False, vega_auto_migrate=False)
    worker.wait_for_exit()
    assert "vega migrate" in worker.logs()


def use_the_database():
    vega.find()
    probe.note("parent", connection_id())


def test_pool_processes_open_their_own_connections_and_leave_their_parents(bare):
    worker = bare.start_worker(concurrency=2, prelude=use_the_database)
    assert vega.wait_all([meets_its_twin.s(), meets_its_twin.s()]).get(PATIENCE) == [None, None]
    pids, connections = zip(*probe.notes("twins"), strict=True)
    assert set(pids) == set(worker.pool_pids())
    if bare.is_postgres:
        (parents,) = probe.notes("parent")
        assert len({parents, *connections}) == 3
        assert bare.sql("SELECT pid FROM pg_stat_activity WHERE pid = :pid", pid=parents)
    assert echo.apply_async([1], countdown=0.01).get(PATIENCE) == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_caller_that_closes_its_connections_leaves_its_parents(bare):
    echo.apply_async(countdown=3600)
    before = connection_id()
    if (pid := os.fork()) == 0:
        try:
            echo.apply_async(task_id="forked", meta=connection_id(), countdown=3600)
            vega.runtime.database.close()
        finally:
            os._exit(0)
    psutil.Process(pid).wait(PATIENCE)
    childs = vega.handle("forked").snapshot().meta
    assert connection_id() == before
    assert childs != before or not bare.is_postgres
