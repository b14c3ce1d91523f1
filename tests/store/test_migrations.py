"""The tables: made on first use, by many at once, beside the application's own, and across releases."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, inspect

from tests.support import PATIENCE, probe, until, vega
from tests.support.sites import Site
from tests.support.stock import add, echo, gated
from tests.support.workers import processes
from vega_celery import KeyHeld, SetupError
from vega_celery.store import migrate, schema
from vega_celery.store.database import Database


def tables(site, in_schema=None):
    with site.vega.runtime.database.engine.connect() as connection:
        return set(inspect(connection).get_table_names(in_schema))


def described(site):
    """The schema as the database itself reports it."""
    with site.vega.runtime.database.engine.connect() as connection:
        found, shape = inspect(connection), {}
        for table in set(found.get_table_names()) - {migrate.VERSION_TABLE}:
            columns = {it["name"]: repr(it) for it in found.get_columns(table)}
            shape[table] = (columns, found.get_pk_constraint(table)["constrained_columns"])
    if site.is_postgres:
        indexes = site.sql("SELECT indexdef FROM pg_indexes WHERE tablename LIKE 'vega%'")
    else:
        indexes = site.sql("SELECT sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL")
        indexes += site.sql("SELECT name FROM sqlite_master WHERE sql LIKE '%AUTOINCREMENT%'")
    return shape, sorted(it for (it,) in indexes)


def test_the_migrations_give_the_declared_schema(bare):
    bare.is_damaged = True
    vega.migrate()
    migrated = described(bare)
    assert set(migrated[0]) == set(schema.metadata.tables)
    with vega.runtime.database.engine.connect() as connection:
        schema.metadata.drop_all(connection)
        schema.metadata.create_all(connection)
    assert migrated == described(bare)


def test_the_code_names_the_newest_migration():
    assert ScriptDirectory(str(Path(migrate.__file__).with_name("migrations"))).get_heads() == [migrate.REVISION]


def test_the_tables_live_beside_the_applications_own(bare):
    with bare.engine(poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("CREATE TABLE alembic_version (version_num text)")
        connection.exec_driver_sql("INSERT INTO alembic_version VALUES ('the shop')")
    assert echo.delay().snapshot().state == "queued"
    assert {table for table in tables(bare) if not table.startswith("vega_")} == {"alembic_version"}
    assert bare.sql("SELECT * FROM alembic_version") == [("the shop",)]


def test_without_auto_migrate_nothing_is_made_until_asked(bare):
    bare.configure(vega_auto_migrate=False)
    with pytest.raises(SetupError, match="vega migrate"):
        echo.delay()
    assert tables(bare) == set()
    vega.migrate()
    handle = echo.delay()
    vega.migrate()
    assert handle.snapshot().state == "queued"


def test_the_previous_release_runs_on_a_newer_schema(bare):
    before = echo.delay()
    bare.sql("ALTER TABLE vega_tasks ADD COLUMN from_the_future integer")
    bare.sql("UPDATE vega_version SET version_num = '9999'")
    bare.configure()
    vega.migrate()
    after = echo.apply_async(after=before.id)
    vega.handle(before.id).cancel()
    assert after.snapshot().reason == "dep-failure"
    assert bare.sql("SELECT version_num FROM vega_version") == [("9999",)]


def test_a_schema_that_the_code_cannot_use_is_refused(bare):
    bare.is_damaged = True
    vega.migrate()
    bare.sql("UPDATE vega_version SET version_num = '9999'")
    bare.sql("UPDATE vega_store SET oldest_code = '9999'")
    bare.configure()
    with pytest.raises(SetupError, match="needs a newer vega-celery"):
        echo.delay()
    with bare.engine(poolclass=NullPool).connect() as connection:
        assert connection.exec_driver_sql("SELECT id FROM vega_tasks").all() == []


def start_on_cue(folder, conf, barrier):
    site = Site(folder, [], conf)
    site.activate()
    barrier.wait(PATIENCE)
    echo.apply_async(countdown=3600, meta=vega.runtime.database.id)


@pytest.mark.parametrize("in_schema", [None, "jobs"])
def test_processes_that_start_together_make_one_schema(bare, in_schema):
    bare.configure(vega_schema=in_schema)
    barrier = processes.Barrier(3)
    starters = [processes.Process(target=start_on_cue, args=(bare.folder, bare.conf, barrier)) for _ in range(3)]
    for starter in starters:
        starter.start()
    for starter in starters:
        starter.join(PATIENCE)
    assert [starter.exitcode for starter in starters] == [0, 0, 0]
    assert [snapshot.meta for snapshot in vega.find()] == [vega.runtime.database.id] * 3


def test_threads_can_make_different_stores_together(tmp_path):
    barrier = threading.Barrier(4)

    def first_use(number):
        with closing(Database(f"sqlite:///{tmp_path}/{number}.sqlite3")) as database:
            barrier.wait(PATIENCE)
            return database.id

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(first_use, range(4)))) == 4


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
@pytest.mark.parametrize("name", ["jobs", "Our Jobs-2"])
def test_a_schema_holds_all_the_tables(bare, name):
    bare.configure(vega_schema=name)
    bare.start_worker(concurrency=2)
    assert vega.wait_all([add.s(1, 2), add.s(3, 4)], then=echo.s()).get(PATIENCE) == [3, 7]
    assert vega.map(echo, range(3), key="k").get(PATIENCE) == [0, 1, 2]
    held = gated.delay("held")
    probe.noted("held")
    held.cancel()
    assert held.when_cancelled(PATIENCE) == "abort"
    assert [event.type for event in vega.subscribe(follow=False)][-1] == "task:cancelled"
    assert (tables(bare), tables(bare, name)) == (set(), {*schema.metadata.tables, migrate.VERSION_TABLE})


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_two_schemas_are_two_stores(bare):
    plain = echo.delay().id
    bare.configure(vega_schema="jobs")
    assert vega.find() == []
    echo.delay()
    bare.configure(vega_schema=None)
    assert [snapshot.id for snapshot in vega.find()] == [plain]


def test_everything_goes_on_past_two_to_the_thirty_first(bare):
    echo.delay()
    if bare.is_postgres:
        bare.sql(f"SELECT setval(oid, {2**31 - 3}) FROM pg_class WHERE relkind = 'S'")
    else:
        bare.sql(f"UPDATE sqlite_sequence SET seq = {2**31 - 3}")
    bare.configure()
    keyed = [echo.apply_async([number], key="k") for number in range(4)]
    assert echo.apply_async(task_id=keyed[3].id).id == keyed[3].id
    assert echo.apply_async(key="k", on_conflict="drop").snapshot().reason == "dedupe"
    with pytest.raises(KeyHeld):
        echo.apply_async(key="k", on_conflict="raise")
    echo.apply_async(queue="unserved")
    assert vega.clear("unserved") == 1
    bare.start_worker(concurrency=1)
    last = vega.wait_all([*keyed, echo.s(4)])
    assert last.get(PATIENCE) == [0, 1, 2, 3, 4]
    assert [event.state for event in last.subscribe()][-1] == "success"
    assert bare.sql("SELECT max(seq) FROM vega_tasks")[0][0] > 2**31
    events = list(vega.subscribe(follow=False))
    assert list(vega.subscribe(events[-3].cursor, follow=False)) == events[-2:]


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_migration_gives_way_to_an_open_transaction_and_lets_writers_by(bare, caplog, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(migrate, "REVISION", "0001")
        vega.runtime.database.migrate()
    with bare.engine(poolclass=NullPool).connect() as reader, ThreadPoolExecutor(1) as thread:
        reader.exec_driver_sql("SELECT count(*) FROM vega_tasks")
        migrating = thread.submit(bare.vega.migrate)
        try:
            until(lambda: "The migration waits" in caplog.text)
            with bare.engine(poolclass=NullPool).begin() as writer:
                writer.exec_driver_sql("UPDATE vega_tasks SET attempt = 0")
            assert not migrating.done()
        finally:
            reader.rollback()
        migrating.result(PATIENCE)
    assert echo.delay().snapshot().state == "queued"
