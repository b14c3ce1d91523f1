"""Finding the app and the database, and failing in one line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from celery import Celery
from sqlalchemy import inspect, make_url

from tests.support.commands import VEGA, child, environment, invoke, refusal, report, run
from tests.support.servers import free_port
from tests.support.stock import echo
from vega_celery import State
from vega_celery.inspection import parsing

NEED_A_STORE = [
    ["tree"],
    ["ls"],
    ["show", "x"],
    ["events"],
    ["check"],
    ["cancel", "x"],
    ["clear", "x"],
    ["resume", "x"],
    ["resolve", "x"],
    ["reject", "x", "no"],
    ["errors"],
    ["flow"],
    ["pause", "x"],
    ["unpause", "x"],
    ["why", "x"],
    ["timeline", "x"],
    ["prune", "--older-than", "7d"],
    ["web", "--port", "0"],
]
PROGRAMS = Path(sys.executable).parent


def test_vega_and_celery_vega_are_one_program(bare, tmp_path):
    (tmp_path / "shop.py").write_text(
        f"import celery, vega_celery\napp = celery.Celery()\napp.conf.update({bare.conf!r})\nvega_celery.Vega(app)\n"
    )
    handle = echo.delay()
    with (
        child(PROGRAMS / "vega", "-A", "shop", "show", handle.id, "--json", cwd=tmp_path) as alone,
        child(PROGRAMS / "celery", "-A", "shop", "vega", "show", handle.id, "--json", cwd=tmp_path) as in_celery,
    ):
        assert json.loads(alone.ends()) == json.loads(in_celery.ends()) == report(bare, "show", handle.id)


def test_the_entry_point_loads_no_command():
    script = "import sys, vega_celery.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name for name in loaded if name.startswith(("rich", "alembic", "vega_celery.cli."))} == {
        "vega_celery.cli.program"
    }


def test_only_migrate_creates_the_tables(bare, tmp_path):
    expected = "has no vega tables: run `vega migrate`" if bare.is_postgres else "there is no database at"
    for command in NEED_A_STORE:
        assert expected in refusal("--database", bare.url, *command)
        assert expected in refusal(*command, app=bare.app)
    assert list(tmp_path.glob("store*")) == []

    assert run(bare, "migrate").startswith("The tables are up to date")
    assert report(bare, "migrate")["revision"] == bare.sql("SELECT version_num FROM vega_version")[0][0]
    assert report(bare, "ls") == report(bare, "tree") == report(bare, "events") == []
    assert invoke("--database", bare.url, "tree").stderr == "No tasks yet.\n"


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_schema_names_where_the_tables_are(bare):
    run(bare, "--schema", "jobs", "migrate")
    assert "vega_tasks" in inspect(bare.vega.runtime.database.engine).get_table_names("jobs")
    bare.configure(vega_schema="jobs")
    join = bare.vega.wait_all([echo.s()])
    assert len(report(bare, "--schema", "jobs", "tree", join.id)["children"]) == 1
    assert "no vega tables" in refusal("--database", bare.url, "ls")


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_password_is_never_shown(bare):
    given = make_url(bare.url)
    password = given.password or "hunter2"
    url = given.set(password=password).render_as_string(hide_password=False)
    for command in (["migrate"], ["migrate", "--json"], ["check"]):
        output = invoke("--database", url, *command).output
        assert f":***@{given.host}" in output and f":{password}@" not in output


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/shop", "Connection refused"),
        ("postgresql://me@127.0.0.1:{port}/shop?password=hunter2", "Connection refused"),
        ("postgresql://me:hunter2@127.0.0.1:port/shop", "must be a URL"),
        ("mysql://me:hunter2@127.0.0.1:{port}/shop", "unsupported database 'mysql'"),
        ("hunter2", "must be a URL"),
    ],
)
def test_a_database_that_cannot_be_used_gets_one_line(url, cause):
    for command in (["ls"], ["tree", "--watch"], ["events", "--follow"], ["migrate"]):
        line = refusal("--database", url.format(port=free_port()), *command)
        assert cause in line and "hunter2" not in line


def test_a_file_that_is_no_database_gets_one_line(tmp_path):
    (tmp_path / "notes.txt").write_text("These are not the tasks that you are looking for.\n" * 10)
    assert refusal("--database", str(tmp_path / "notes.txt"), "ls").endswith("file is not a database")


def test_with_nothing_named_the_environment_or_the_default_file_serves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert refusal("ls").endswith("vega.sqlite3: name an app with -A, or a database with --database")
    assert list(tmp_path.iterdir()) == []
    invoke("migrate", VEGA_DATABASE_URL="sqlite:///other.sqlite3")
    assert "other.sqlite3" in invoke("check", VEGA_DATABASE_URL="sqlite:///other.sqlite3").stdout
    assert "other.sqlite3" in invoke("--database", "other.sqlite3", "check", CELERY_APP="ignored").stdout


def test_an_app_that_cannot_be_used_gets_one_line():
    assert refusal("-A", "no_such_app", "ls").endswith("ModuleNotFoundError: No module named 'no_such_app'")
    assert "'plain' has no Vega" in refusal("ls", app=Celery("plain", set_as_current=False))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["-A", "shop", "--database", "sqlite:///x", "ls"], "not both"),
        (["-A", "shop", "--schema", "jobs", "ls"], "vega_schema"),
        (["ls", "--state", "runing"], "unknown state 'runing': use one of idle, "),
        (["ls", "--since", "yesterday"], "'yesterday' is not a duration"),
        (["ls", "--name", "\0"], "no NUL"),
        (["ls", "--limit", "-1"], "must be 0 or more"),
        (["events", "--after", "x"], "is not an event's cursor"),
        (["clear", ""], "1 to 512 characters"),
    ],
)
def test_bad_options_are_refused_by_name(arguments, complaint):
    assert complaint in invoke(*arguments, code=2).stderr


def test_durations_and_states_are_taken_as_typed():
    seconds = {"90": 90, "90m": 5400, "7D": 604800, "1h30m": 5400, "1.5 hours": 5400, "2w 1d": 1296000, "250ms": 0.25}
    assert {text: parsing.duration(text) for text in seconds} == seconds
    for bad in ("", "-1h", "1y", "1h30", "h", "nan", "1e9"):
        with pytest.raises(ValueError, match="not a duration"):
            parsing.duration(bad)
    assert parsing.states("Canceled, PARKED_DEPS") == [State.PARKED_DEPS, State.CANCELLED]
    assert parsing.states("unfinished") == [state for state in State if not state.is_final]


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_a_pipe_that_closes_early_gets_no_traceback(bare):
    bare.vega.map(echo, range(2000))
    command = [*VEGA, "--database", bare.url, "ls", "-n", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment()) as process:
        assert process.stdout.readline().startswith(b"ID ")
        process.stdout.close()
        assert process.stderr.read() == b""


def test_following_outlasts_a_restart_of_the_database(own_servers):
    handle = echo.delay()
    with child(*VEGA, "--database", own_servers.url, "events", handle.id, "--follow") as following:
        following.says("queued")
        own_servers.postgres.stop()
        following.says("Waiting for the database")
        own_servers.postgres.start()
        handle.cancel()
        assert "cancelled" in following.ends()
