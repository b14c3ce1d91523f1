"""A secret passed as an argument is stored only for as long as the task may have to be sent again."""

import uuid

import pytest

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.stock import echo, gated
from vega_celery.store.schema import metadata


@task
def logs_in(*_, password=None):
    return "in"


@task
def is_locked_out(password):
    raise PermissionError("locked out")


@task(bind=True)
def logs_in_at_the_second_try(self, password):
    if not self.request.retries:
        raise self.retry(countdown=0)


@task
def hands_on(password):
    return logs_in.delay(password)


@pytest.fixture
def secret():
    return f"secret-{uuid.uuid4().hex}"


def places(site, secret):
    """The columns that hold the secret."""
    rows = ((table, row) for table in metadata.tables for row in site.sql(f"SELECT * FROM {table}"))
    return {f"{table}.{name}" for table, row in rows for name, value in row._mapping.items() if secret in repr(value)}


WAYS = {
    "alone": lambda secret: logs_in.delay(password=secret),
    "parked": lambda secret: logs_in.apply_async([secret], after=echo.delay(), key="login"),
    "retried": lambda secret: logs_in_at_the_second_try.delay(secret),
    "handed on": lambda secret: hands_on.delay(secret),
    "in a join": lambda secret: vega.wait_all([logs_in.s(secret)], then=logs_in.s(secret)),
    "in a map": lambda secret: vega.map(logs_in, [secret] * 20),
    "in a compensation": lambda secret: vega.wait_all([logs_in.s(secret)], compensate=logs_in.s(secret)),
    "later in a chain": lambda secret: (echo.s() | logs_in.s(secret)).delay(),
    "in an errback": lambda secret: echo.apply_async(link_error=logs_in.si(secret)),
}


@pytest.mark.parametrize("way", WAYS)
def test_arguments_are_erased_on_success(site, secret, way):
    WAYS[way](secret).get(PATIENCE)
    until(lambda: not places(site, secret), lambda: f"the secret to leave {places(site, secret)}", patience=15)
    assert secret not in site.workers[0].logs()


def test_a_waiting_task_holds_them_in_one_column_and_shows_them_nowhere(site, secret):
    handle = logs_in.apply_async([secret], after=gated.delay("first"))
    assert places(site, secret) == {"vega_tasks.payload"}
    assert handle.snapshot().arguments is None
    assert secret not in repr([handle, handle.snapshot(), handle.events(), handle.tree(), handle.args, vega.find()])
    probe.release("first")
    handle.get(PATIENCE)
    assert places(site, secret) == set()


def test_a_failed_task_keeps_them_only_for_resuming(site, secret):
    snapshot = reaches(is_locked_out.delay(secret), "error")
    site.workers[0].logged(f"{snapshot.id}] raised")
    assert places(site, secret) == {"vega_tasks.payload"}
    assert secret not in repr(snapshot) + site.workers[0].logs()


def test_a_refused_call_does_not_repeat_them(site, secret):
    for call in (lambda: logs_in.delay(secret, object()), lambda: is_locked_out.delay(secret, secret)):
        with pytest.raises(Exception, match=r"logs_in|is_locked_out") as raised:
            call()
        assert secret not in str(raised.value)


def test_shown_arguments_outlast_success_and_honour_argsrepr(bare):
    bare.configure(vega_show_arguments=True)
    bare.start_worker(concurrency=1)
    plain = logs_in.delay("ada", password="open")
    redacted = logs_in.apply_async(["hidden"], {"password": "hidden"}, argsrepr="(***)", kwargsrepr="{***}")
    assert reaches(plain, "success").arguments == "('ada',) {'password': 'open'}"
    assert reaches(redacted, "success").arguments == "(***) {***}"
