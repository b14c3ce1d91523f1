"""Django's test runner, and other ways to set a project up. The project's own tests are `project/orders/unit.py`."""

import uuid

import pytest

from tests.django.projects import Project, on_postgres, on_sqlite
from tests.support.servers import Databases


@pytest.fixture
def url(databases):
    url = databases.create()
    yield url
    databases.drop(url)


def run_its_tests(project, *options):
    output = project.manage("test", "orders.unit", "--noinput", *options)
    assert "Ran 8 tests" in output and "Traceback" not in output


@pytest.mark.parametrize("processes", ["1", "2"])
def test_the_test_database_on_postgresql_is_used_and_dropped(tmp_path, url, databases, processes):
    project = Project(tmp_path, on_postgres(url))
    run_its_tests(project, "--parallel", processes)
    assert (
        databases.execute("SELECT 1 FROM pg_database WHERE datname LIKE %s", f"test_{project.database['NAME']}%") == []
    )
    assert Databases(url).execute("SELECT 1 FROM pg_tables WHERE schemaname = 'public'") == []


@pytest.mark.parametrize("name", [None, "test.sqlite3"], ids=["in memory", "in a file"])
def test_the_test_database_on_sqlite_leaves_no_file(tmp_path, name):
    run_its_tests(Project(tmp_path, on_sqlite(tmp_path, TEST={"NAME": name})), "--parallel", "2")
    assert list(tmp_path.glob("*.sqlite3*")) == []


def test_a_store_elsewhere_is_migrated_but_not_by_the_tests_and_shares_no_transaction(tmp_path):
    store = tmp_path / "store.sqlite3"
    project = Project(tmp_path, on_sqlite(tmp_path), CELERY_VEGA_DATABASE_URL=f"sqlite:///{store}")
    project.manage("test", "orders.unit", "-k", "eager")
    assert not store.exists()
    project.manage("migrate")
    assert store.exists()
    project.scenario("another_database")


def test_the_store_takes_djangos_role_and_search_path(tmp_path, url, databases):
    role, database = f"shop owner {uuid.uuid4().hex}", Databases(url)
    database.execute(f'CREATE ROLE "{role}"; CREATE SCHEMA shop AUTHORIZATION "{role}"')
    try:
        Project(tmp_path, on_postgres(url, assume_role=role, options="-c search_path=shop")).manage("migrate")
        found = database.execute("SELECT schemaname, tableowner FROM pg_tables WHERE tablename = 'vega_tasks'")
        assert found == [("shop", role)]
    finally:
        database.execute(f'DROP OWNED BY "{role}"; DROP ROLE "{role}"')


def test_installing_the_app_is_enough(tmp_path):
    project = Project(tmp_path, on_sqlite(tmp_path), MODULE="least_settings")
    project.manage("migrate")
    assert f"No problems in sqlite:///{tmp_path}/shop.sqlite3" in project.manage("vega", "check").replace("\n", "")
