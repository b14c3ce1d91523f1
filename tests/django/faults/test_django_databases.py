"""Django's databases as people run them. The scenarios are in `tests/django/project/orders/setups.py`."""

from contextlib import closing

import pytest

from tests.conftest import BACKENDS, require
from tests.django.projects import Project, on_postgres, on_sqlite
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import changed
from tests.support.servers import Databases, Postgres


@pytest.fixture(scope="module")
def server():
    require("initdb")
    with closing(Postgres()) as postgres:
        yield postgres.require_passwords().start()


@pytest.fixture(params=BACKENDS)
def project(request, tmp_path):
    """One with a second database, `orders`."""
    is_sqlite = request.param == "sqlite"
    project = Project(
        tmp_path, on_sqlite(tmp_path) if is_sqlite else on_postgres(request.getfixturevalue("server").create())
    )
    project.settings["DATABASES"]["orders"] = on_sqlite(tmp_path, NAME=str(tmp_path / "orders.sqlite3"))
    project.manage("migrate")
    return project


def test_credentials_are_read_at_each_connect(server, tmp_path):
    server.execute("CREATE ROLE rotating LOGIN SUPERUSER PASSWORD 'first'")
    database = on_postgres(changed(server.create(), username="rotating", password="first"))
    Project(tmp_path, database, CELERY_VEGA_AUTO_MIGRATE=True).scenario("rotation", "setups")


def test_assume_role_works_through_pgbouncer_and_does_not_leak(server, tmp_path):
    require("pgbouncer")
    server.execute("""CREATE ROLE "shop owner"; CREATE ROLE app LOGIN NOINHERIT PASSWORD 'x' IN ROLE "shop owner" """)
    direct = Databases(server.create())
    direct.execute('GRANT ALL ON SCHEMA public TO "shop owner"')
    with closing(PgBouncer(changed(direct.url, username="app", password="x"))) as pooler:
        Project(tmp_path, on_postgres(pooler.start().url, assume_role="shop owner")).scenario("assumed_role", "setups")
        assert Databases(pooler.url).execute("SELECT current_user") == [("app",)]
    assert direct.execute("SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'public'") == [("shop owner",)]


def test_a_store_that_is_down_just_after_the_commit_fails_nothing(project):
    project.scenario("store_down_after_the_commit", "setups")


def test_a_transaction_inside_atomic_on_another_database_is_refused(project):
    project.scenario("atomic_on_another_database", "setups")
    project.scenario("a_test_case_on_two_databases", "setups")


def test_a_first_call_in_atomic_does_not_wait_for_its_own_lock_to_create_the_tables(tmp_path):
    database = on_sqlite(tmp_path, OPTIONS={"transaction_mode": "IMMEDIATE"})
    Project(tmp_path, database, CELERY_VEGA_AUTO_MIGRATE=True).scenario("first_call_before_migrate", "setups")


def test_a_sqlite_name_may_be_a_uri(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path, NAME=f"file:{tmp_path}/shop.sqlite3?mode=rwc"))
    project.manage("migrate")
    project.scenario("rollback")
