"""The canvas with no result backend, and with those that work otherwise than Redis."""

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError

from tests.adoption import steps
from tests.adoption.apps import backend_reaches, in_backend, site_with_backend, steps_of
from tests.adoption.steps import delegates, errback, plain_add, plain_record, replaces, total
from tests.conftest import open_site
from tests.support import PATIENCE, probe, task, vega
from tests.support.stock import add, echo, fail, gated, record, record_failed


@pytest.fixture(scope="module")
def _unbacked(request, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("unbacked"), "sqlite") as site:
        site.modules.append(steps.__name__)
        site.configure()
        site.start_worker(concurrency=2)
        yield site


@pytest.fixture
def unbacked(_unbacked):
    _unbacked.activate()
    yield _unbacked
    _unbacked.settle_down()


@task
def joins():
    return vega.wait_all([echo.s(1), echo.s(2)], then=total.s())


def test_with_no_backend_a_mixed_chain_gives_its_result(unbacked):
    assert (add.s(1, 1) | plain_add.s(1) | add.s(1)).delay().get(PATIENCE) == 4


def test_with_no_backend_a_group_gives_its_results(unbacked):
    assert group(add.s(1, 1), joins.s()).delay().get(PATIENCE) == [2, 3]


def test_with_no_backend_a_chain_raises_an_earlier_steps_error(unbacked):
    result = (fail.s("early") | plain_record.s() | record.s()).on_error(errback.s()).delay()
    with pytest.raises(ValueError, match="early"):
        result.get(PATIENCE)
    assert probe.noted("errback") == [[steps_of(result)[0].id, "ValueError", 1]]


def test_with_no_backend_a_step_that_cannot_be_sent_fails_the_chain(unbacked):
    with pytest.raises(TypeError, match="positional"):
        (echo.s(1) | add.s("one", "too many") | record.s()).delay().get(PATIENCE)


def test_with_no_backend_links_wait_for_a_returned_handle(unbacked):
    joins.apply_async(link=plain_record.s())
    delegates.apply_async([fail.s()], link_error=record_failed.s(), task_id="failing")
    assert (probe.noted("record"), probe.noted("errback")) == ([3], ["failing"])


@pytest.mark.parametrize("position", range(3))
def test_with_no_backend_a_cancel_ends_the_wait_for_a_chain(unbacked, position):
    handles = steps_of((gated.s("a") | echo.s() | record.s()).delay())
    handles[position].revoke()
    probe.release("a")
    with pytest.raises(TaskRevokedError):
        handles[-1].get(PATIENCE)
    assert probe.notes("record") == []


@pytest.mark.parametrize(
    ("replacement", "value"),
    [(lambda: add.s(1, 2) | plain_add.s(1), 4), (lambda: group(add.s(1, 2), echo.s(5)), [3, 5])],
    ids=["chain", "group"],
)
def test_with_no_backend_a_task_is_replaced(unbacked, replacement, value):
    assert (replaces.s(replacement()) | echo.s()).delay().get(PATIENCE) == value


def test_the_rpc_backend_gets_replies_for_every_kind_of_end(request, tmp_path):
    with site_with_backend(request, tmp_path, result_backend="rpc://") as site:
        site.start_worker(concurrency=1)
        waiting = echo.apply_async(countdown=3600)
        waiting.cancel()
        assert group(add.s(1, 1), plain_add.s(1, 2), joins.s()).delay().get(PATIENCE) == [2, 3, 3]
        assert (joins.s() | plain_add.s(1)).delay().get(PATIENCE) == 4
        with pytest.raises(TaskRevokedError):
            in_backend(waiting).get(PATIENCE)


def test_the_database_backend_polls_a_chord_to_its_end(request, tmp_path):
    conf = {"result_backend": f"db+sqlite:///{tmp_path}/results.sqlite3", "result_chord_retry_interval": 0.05}
    with site_with_backend(request, tmp_path, **conf) as site:
        site.app.backend.get_task_meta("creates the tables")
        site.start_worker(concurrency=2)
        whole = chord([joins.s(), plain_add.s(1, 1)], total.s()).delay()
        cut = [chord([gated.s(name, heed=name == "a"), echo.s()], plain_record.s()).delay() for name in "ab"]
        for name, result in zip("ab", cut, strict=True):
            probe.noted(name)
            result.parent.results[0].cancel()
        probe.release("b")
        assert whole.get(PATIENCE) == 5
        for result in cut:
            assert isinstance(backend_reaches(result, "FAILURE").result, ChordError)
        assert probe.notes("record") == []
