"""Celery's revoke, by id and with no worker up, of a step that has no row yet."""

import pytest
from celery import chain
from celery.exceptions import TaskRevokedError

from tests.adoption.apps import steps_of
from tests.support import PATIENCE, app, probe, task


@task
def tracked(name):
    probe.note("ran", name)


@task(tracked=False)
def plain(name):
    probe.note("ran", name)


@pytest.mark.parametrize("first", [tracked, plain], ids=["after a tracked step", "after a plain step"])
def test_the_step_never_runs(bare, first):
    _, charge, _ = steps_of(chain(first.si("price"), tracked.si("charge"), tracked.si("ship")).delay())
    spared = chain(first.si("other price"), tracked.si("other charge")).delay()
    for _ in range(2):
        app.control.revoke(charge.id)
    bare.start_worker(concurrency=1)
    with pytest.raises(TaskRevokedError):
        charge.get(PATIENCE)
    spared.get(PATIENCE)
    assert sorted(probe.notes("ran")) == ["other charge", "other price", "price"]
    assert bare.sql("SELECT 1 FROM vega_revokes") == []


def test_one_that_no_step_has_taken_in_a_month_is_dropped(bare):
    app.control.revoke(["old", "recent"])
    for task_id, days in (("old", 31), ("recent", 29)):
        bare.sql("UPDATE vega_revokes SET at = at - :age WHERE task_id = :id", age=days * 86400, id=task_id)
    app.control.revoke("new")
    assert sorted(it.task_id for it in bare.sql("SELECT task_id FROM vega_revokes")) == ["new", "recent"]
