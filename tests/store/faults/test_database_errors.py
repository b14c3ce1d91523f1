"""An error of the database is passing, of the row, or of the process."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import create_engine, event, text

from tests.conftest import open_site, require
from tests.support import PATIENCE, path, probe, servers, until, vega
from tests.support.postgres import changed, holding, on_postgres, set_default, someone_waits, through
from tests.support.stock import echo, gated
from vega_celery import SetupError
from vega_celery.store.connections.errors import Meaning, meaning
from vega_celery.store.database import Database

ONE = text("SELECT 1")
ONE_RUN = ["idle", "queued", "running", "success"]


@pytest.fixture(scope="module")
def guarded():
    """A server that asks for passwords."""
    require("initdb")
    with closing(servers.Postgres()) as server:
        server.require_passwords().start().execute("CREATE ROLE shop LOGIN SUPERUSER PASSWORD 'hunter2'")
        server.shop = changed(server.url, username="shop", password="hunter2")
        yield server


def raised_by(call, *arguments):
    with pytest.raises(Exception) as raised:
        call(*arguments)
    return raised.value


@pytest.mark.parametrize("form", ["url", "engine"])
@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ({"database": "shpo"}, 'database "shpo" does not exist: check its name'),
        ({"username": "shpo"}, "check the user and the password"),
        ({"password": "hunter22"}, "password authentication failed"),
        ({"query": {"sslmood": "disable"}}, "sslmood"),
        ({"query": {"sslmode": "require"}}, "SSL"),
    ],
)
def test_a_mistyped_login_is_refused_without_the_password(guarded, mistake, said, form):
    url = changed(guarded.shop, drivername="postgresql+psycopg", **mistake)
    error = raised_by(Database(url if form == "url" else create_engine(url)).all, ONE)
    assert (meaning(error), said in str(error)) == (Meaning.OF_THE_PROCESS, True), error
    assert "hunter2" not in "".join(traceback.format_exception(error))


def test_a_password_with_an_at_sign_is_not_shown_as_the_host():
    error = raised_by(Database, "postgresql://shop:hun@ter2@127.0.0.1/shop")
    assert "%40" in str(error) and "ter2" not in str(error)


def test_a_server_that_is_down_at_first_use_is_waited_for():
    error = raised_by(Database(f"postgresql://shop@127.0.0.1:{servers.free_port()}/shop").all, ONE)
    assert meaning(error) is Meaning.PASSING


def test_a_refused_login_is_passing_once_one_has_worked(guarded):
    guarded.execute("CREATE ROLE rotating LOGIN SUPERUSER PASSWORD 'first'")
    with closing(Database(changed(guarded.url, username="rotating", password="first"))) as database:
        database.all(ONE)
        database.close()
        guarded.execute("ALTER ROLE rotating PASSWORD 'second'")
        assert [meaning(raised_by(it.all, ONE)) for it in (database, database.reserved())] == [Meaning.PASSING] * 2
        guarded.execute("ALTER ROLE rotating PASSWORD 'first'")
        assert database.all(ONE) == [(1,)]


def test_a_hook_that_cannot_fetch_the_password_is_an_outage(guarded):
    engine, vault = create_engine(changed(guarded.url, drivername="postgresql+psycopg")), {"password": ""}
    event.listen(engine, "do_connect", lambda *call: call[3].update(password=vault["password"]))
    with closing(Database(engine)) as database:
        database.all(ONE)
        database.close()
        vault.clear()
        assert meaning(raised_by(database.all, ONE)) is Meaning.PASSING


@pytest.mark.parametrize("mistake", [{"database": "shpo"}, {"password": "hunter22"}])
def test_a_worker_with_a_mistyped_login_stops_and_says_why(guarded, request, tmp_path, mistake):
    with open_site(request, tmp_path, "postgres", changed(guarded.shop, **mistake)) as site:
        worker = site.start_worker(concurrency=1, wait=False)
        worker.wait_for_exit()
        assert "cannot use the database" in worker.logs()
        assert "hunter2" not in worker.logs() and " ready." not in worker.logs()


@pytest.mark.parametrize(
    ("granted", "missing"), [("SELECT", "table vega_"), ("ALL", "sequence vega_")], ids=["tables", "sequences"]
)
def test_a_missing_privilege_is_named(guarded, granted, missing):
    url, user = guarded.create(), f"may_{granted.lower()}"
    guarded.execute(f"CREATE ROLE {user} LOGIN PASSWORD 'x'")
    with closing(Database(url)) as owner, closing(Database(changed(url, username=user, password="x"))) as database:
        servers.Databases(url).execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        with pytest.raises(SetupError, match="permission denied for schema public"):
            database.all(ONE)
        owner.write(text(f"GRANT {granted} ON ALL TABLES IN SCHEMA public TO {user}"))
        assert database.all(text("SELECT id FROM vega_tasks")) == []
        with pytest.raises(SetupError, match=f"permission denied for {missing}"):
            database.require_writable()


def test_a_sqlite_file_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "notes").write_text("not a database, but long enough to have a header" * 5)
    (tmp_path / "folder").mkdir()
    with closing(Database(f"sqlite:///{tmp_path}/store")) as store:
        store.migrate()
    for name, said in [
        (f"{tmp_path}/notes", "not a database"),
        (f"{tmp_path}/folder", "unable to open"),
        (f"file:{tmp_path}/store?uri=true&mode=ro", "readonly"),
    ]:
        with closing(Database(f"sqlite:///{name}")) as database, pytest.raises(SetupError, match=said):
            database.require_writable()


SLOW = """CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(30); RETURN NEW; END';
CREATE TRIGGER slow BEFORE INSERT ON vega_tasks FOR EACH ROW WHEN (NEW.id LIKE '{}') EXECUTE FUNCTION slow()"""
STARTS = {
    "one statement": lambda: echo.apply_async(task_id="huge"),
    "a step": lambda: echo.apply_async(task_id="huge", key="k"),
}


@pytest.fixture
def impatient(bare):
    bare.vega.migrate()
    set_default(bare.url, "statement_timeout = '600ms'")
    bare.configure()
    return bare


@on_postgres
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(("slow_ids", "expected"), [("huge", Meaning.OF_THE_ROW), ("%", Meaning.PASSING)])
def test_a_statement_timeout_is_of_the_row_only_if_other_writes_work(impatient, start, slow_ids, expected):
    servers.Databases(impatient.url).execute(SLOW.format(slow_ids))
    error = raised_by(STARTS[start])
    assert ("statement timeout" in str(error), meaning(error)) == (True, expected)
    assert impatient.sql("SELECT id FROM vega_tasks") == []


@on_postgres
@pytest.mark.parametrize("lock", ["table", "row", "stripe"])
def test_a_statement_timeout_while_waiting_for_a_lock_is_passing(impatient, lock):
    handle, database = echo.delay(), vega.runtime.database
    statement = {
        "table": "LOCK TABLE vega_tasks IN SHARE MODE",
        "row": "SELECT FROM vega_tasks FOR UPDATE",
        "stripe": database.locking("pg_advisory_xact_lock", range(1024)),
    }[lock]
    with holding(impatient.url, statement):
        assert meaning(raised_by(handle.cancel)) is Meaning.PASSING


@on_postgres
def test_a_stall_past_the_statement_timeout_fails_no_claim_and_no_outcome(impatient):
    worker = impatient.start_worker(concurrency=2, vega_lease_seconds=60)
    finishing, claimed = gated.delay("finishing"), echo.apply_async([1], queue="held")
    [message] = impatient.take_messages("held")
    probe.noted("finishing")
    with holding(impatient.url, "SELECT FROM vega_tasks FOR UPDATE"):
        impatient.deliver(message)
        probe.release("finishing")
        until(lambda: worker.logs().count("canceling statement") >= 2, worker.logs)
    assert (finishing.get(PATIENCE), claimed.get(PATIENCE)) == ("finishing", 1)
    assert [path(finishing), path(claimed)] == [ONE_RUN] * 2


@on_postgres
@pytest.mark.parametrize("way", ["direct", "pgbouncer"])
def test_a_roles_lock_timeout_fails_no_call(bare, way):
    direct = bare.url
    vega.migrate()
    set_default(direct, "lock_timeout = '20ms'")
    with through(way, bare) as url, ThreadPoolExecutor(1) as pool:
        bare.configure(vega_database_url=url)
        for call in (vega.find, echo.delay, *STARTS.values(), lambda: vega.handle("huge").cancel()):
            with holding(direct, "LOCK TABLE vega_tasks"):
                done = pool.submit(call)
                someone_waits(direct, 0.1)
            done.result(PATIENCE)


@on_postgres
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("condition", ["serialization_failure", "deadlock_detected", "lock_not_available"])
def test_a_conflict_is_tried_again_and_is_passing(bare, start, condition):
    vega.migrate()
    servers.Databases(bare.url).execute(
        "CREATE SEQUENCE tries; CREATE FUNCTION clash() RETURNS trigger LANGUAGE plpgsql AS "
        f"$$BEGIN IF nextval('tries') < 12 THEN RAISE {condition}; END IF; RETURN NEW; END$$; "
        "CREATE TRIGGER clash BEFORE INSERT ON vega_tasks FOR EACH ROW EXECUTE FUNCTION clash()"
    )
    assert meaning(raised_by(STARTS[start])) is Meaning.PASSING
    assert path(STARTS[start]()) == ONE_RUN[:2]
