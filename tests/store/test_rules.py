"""Each shared rule gives the same answer for a row in memory as it does in SQL."""

from itertools import product

import pytest
from sqlalchemy import create_engine, insert, literal, select, update

from vega_celery.lifecycle.columns import BLOBS, DEFAULTS
from vega_celery.store import rules
from vega_celery.store.claims import Claimant
from vega_celery.store.rows import Row
from vega_celery.store.schema import tasks

REQUIRED = {"id": "one", "name": "charge", "state": "queued", "root_id": "one", "stripe": 1, "created_at": 1.0}
BY = Claimant("token", "worker", "host")
AT = 100.0


@pytest.fixture
def stored():
    """Writes a row. Gives it as the step holds it, and a function that runs a statement on it."""
    engine = create_engine("sqlite://")
    tasks.create(engine)
    with engine.connect() as connection:

        def store(**columns):
            connection.execute(tasks.delete())
            connection.execute(insert(tasks), REQUIRED | columns)
            return Row({}, REQUIRED | columns), lambda statement: connection.execute(statement).one()._mapping

        yield store
    engine.dispose()


def test_a_new_row_has_the_same_defaults_in_the_table_and_in_memory(stored):
    row, run = stored()
    found = dict(run(select(tasks)))
    assert found == DEFAULTS | REQUIRED | {"seq": found["seq"]}
    assert all(getattr(row, name) == value for name, value in found.items() if name not in (*BLOBS, "seq"))


def test_a_large_column_that_was_not_read_does_not_pass_for_empty():
    changes = {}
    row = Row(changes, REQUIRED)
    with pytest.raises(AttributeError):
        _ = row.payload
    row.payload = None
    assert changes == {"one": {"payload": None}}


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"watched": True},
        {"key_turn": 0},
        {"compensates": True},
        {"windowed": True},
        {"twin_epoch": 2},
        {"is_workflow": True},
    ],
)
def test_an_ending_has_no_consequence_only_if_nothing_hangs_on_the_row(stored, columns):
    row, run = stored(**columns)
    assert rules.has_no_consequence(row) is (not columns)
    assert run(select(rules.has_no_consequence(tasks.c).label("answer")))["answer"] is (not columns)


@pytest.mark.parametrize(("backup_after", "wake_at"), [(None, None), (0.0, AT), (5.0, AT + 5)])
def test_a_claim(stored, backup_after, wake_at):
    row, run = stored(epoch=3, attempt=1, sent_at=9.0, rides=True, worker_id="holder", backup_after=backup_after)
    expected = {
        **{"epoch": 4, "live_epoch": 4, "attempt": 2, "claim": "token", "worker_id": "worker", "worker": "host"},
        **{"started_at": AT, "wake_at": wake_at, "sent_at": None, "rides": False, "is_monitored": None},
        "is_waking": None,
    }
    assert rules.claimed(row, AT, BY) == expected
    claim = update(tasks).values(rules.claimed(tasks.c, literal(AT), BY._replace(is_monitored=literal(False))))
    assert dict(run(claim.returning(*(tasks.c[name] for name in expected)))) == expected


def test_the_claim_of_a_woken_workflow_goes_on_with_its_attempt(stored):
    row, run = stored(attempt=1, started_at=5.0, is_waking=True)
    expected = {"attempt": 1, "started_at": 5.0, "is_waking": None}
    assert rules.claimed(row, AT, BY).items() >= expected.items()
    claim = update(tasks).values(rules.claimed(tasks.c, literal(AT), BY._replace(is_monitored=literal(False))))
    assert dict(run(claim.returning(*(tasks.c[name] for name in expected)))) == expected


@pytest.mark.parametrize(("had_undo", "has_undo", "is_progress"), list(product([False, True], repeat=3)))
def test_a_recorded_call(stored, had_undo, has_undo, is_progress):
    row, run = stored(recoveries=2, shared_losses=3, compensates=had_undo)
    expected = {"is_workflow": True, "calls": 8, "compensates": had_undo or has_undo}
    expected |= {"recoveries": 0, "shared_losses": None} if is_progress else {"recoveries": 2, "shared_losses": 3}
    assert rules.recorded(row, 7, has_undo, is_progress) == expected
    record = update(tasks).values(rules.recorded(tasks.c, literal(7), literal(has_undo), literal(is_progress)))
    assert dict(run(record.returning(*(tasks.c[name] for name in expected)))) == expected


@pytest.mark.parametrize(
    ("is_taken", "is_made", "due"), [(False, False, AT), (True, False, AT + 15), (True, True, None)]
)
def test_when_a_report_is_due(stored, is_taken, is_made, due):
    delay = rules.report_delay(15.0, is_taken, is_made)
    for reports, expected in ((True, due), (False, None)):
        row, run = stored(reports=reports)
        assert rules.report_at(row, AT, delay) == expected
        assert run(select(rules.report_at(tasks.c, literal(AT), literal(delay)).label("due")))["due"] == expected


@pytest.mark.parametrize(("state", "keeps_payload"), list(product(["success", "error", "cancelled"], [False, True])))
def test_arguments_are_erased_after_a_success_that_no_resume_can_undo(stored, state, keeps_payload):
    secrets = dict.fromkeys(["payload", "options", "input", "undo"], b"secret")
    row, run = stored(state=state, keeps_payload=keeps_payload, **secrets)
    is_erased = (state, keeps_payload) == ("success", False)
    assert rules.will_never_run_again(row.state, row.keeps_payload) is is_erased
    erase = update(tasks).values(rules.erased_arguments(tasks.c, tasks.c.state, tasks.c.keeps_payload))
    left = dict(run(erase.returning(*(tasks.c[name] for name in secrets))))
    assert left == (dict.fromkeys(secrets) if is_erased else secrets)
