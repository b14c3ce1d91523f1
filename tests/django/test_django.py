"""A real Django project, with a prefork worker. The scenarios are in `project/orders/live.py`."""

import json
from contextlib import ExitStack, closing

import django
import pytest

from tests.conftest import BACKENDS, require
from tests.django.projects import Project, on_postgres, on_sqlite
from tests.support import servers

pytestmark = pytest.mark.xdist_group("django")  # its tests share a worker


@pytest.fixture(scope="module", params=BACKENDS)
def project(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("django")
    with ExitStack() as stack:
        if request.param == "sqlite":
            project = Project(
                folder,
                on_sqlite(folder),
                CELERY_BROKER_URL=f"sqlite:///{folder}/broker.sqlite3",
                CELERY_BROKER_TRANSPORT="vega_celery.sqlite_broker:Transport",
            )
        else:
            require("redis-server")
            databases = request.getfixturevalue("databases")
            stack.callback(databases.drop, url := databases.create())
            redis = stack.enter_context(closing(servers.Redis())).start()
            pool = {"pool": {"min_size": 1, "max_size": 2}} if django.VERSION >= (5, 1) else {}
            project = Project(folder, on_postgres(url, **pool), CELERY_BROKER_URL=redis.url)
        project.before_migrate = project.manage("vega", "ls", status=1)
        project.manage("migrate")
        log = stack.enter_context(project.worker())
        yield project
        assert "Traceback" not in log.read_text()
        assert "No problems" in project.manage("vega", "check")


def test_the_tables_are_made_by_migrate_in_djangos_database(project):
    assert "there is no database" in project.before_migrate or "has no vega tables" in project.before_migrate
    assert "vega_tasks" in project.manage("inspectdb", "vega_tasks").partition("db_table")[2]


def test_tasks_and_joins_run_after_the_commit(project):
    project.scenario("commit")


def test_a_rollback_leaves_no_task(project):
    project.scenario("rollback")


def test_a_savepoint_takes_back_only_its_own_tasks(project):
    project.scenario("savepoints")


def test_outside_atomic_the_block_is_a_transaction_of_its_own(project):
    project.scenario("no_atomic_around_it")


def test_a_task_runs_though_its_caller_died_right_after_the_commit(project):
    project.scenario("death_after_the_commit")
    project.scenario("orphan")


def test_a_plain_start_inside_atomic_does_not_wait_for_it_in_a_caller_or_in_a_body(project):
    project.scenario("plain_start_inside_atomic")


def test_a_cancel_inside_atomic_works_or_is_refused_at_once(project):
    project.scenario("cancel_inside_atomic")


def test_a_transaction_waits_for_another_writer(project):
    project.scenario("another_writer")


def test_a_workflow_keeps_its_calls_out_of_atomic_and_a_webhook_resolves_inside_it(project):
    project.scenario("workflow")


def test_an_async_view_starts_its_task_on_the_requests_thread(project):
    project.scenario("async_view")


def test_settings_come_from_the_celery_namespace(project):
    project.scenario("settings")


def test_children_get_working_connections_after_the_parent_used_djangos_pool(project):
    project.scenario("two_children")


def test_manage_py_vega_is_the_vega_program(project):
    project.scenario("no_atomic_around_it")
    listed = json.loads(project.manage("vega", "--settings=shop.settings", "ls", "--json", "--limit", "1"))
    assert [task["name"] for task in listed] == ["orders.tasks.charge"]
    assert "Usage: manage.py vega" in project.manage("vega", "no-such-command", status=2)
    assert "cancel" in project.manage("help", "vega")
