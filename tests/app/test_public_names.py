"""Users' programs rely on these names. Removing or renaming one breaks them."""

from dataclasses import fields

import celery.exceptions
from celery.result import AsyncResult

import vega_celery
from vega_celery import CancelReason, Event, Handle, Snapshot, State, Step, Vega

EXPORTED = """
    Aborted CancelReason Context Counts DeadlineExceeded Event Failure Finding Handle JoinFailed KeyHeld LogLine Node
    NotResumable OpenJoin PayloadTooLarge Progress Scope SetupError Signal Snapshot State TaskCancelled UnknownTask
    TrackedTask Unreadable Vega VegaError WaitCycle current_context shared_task
    Awaited Promise PromiseRejected ReplayMismatch Step WaitTimeout shared_workflow HeldBy ErrorGroup Tally
"""


def words(text):
    return set(text.split())


def test_exported_names():
    assert set(vega_celery.__all__) == words(EXPORTED)
    assert words(EXPORTED) <= set(dir(vega_celery))


def test_states_and_reasons_are_strings():
    assert set(State) == words("idle parked:deps parked:coordinator queued running cancelling success error cancelled")
    assert set(CancelReason) == words("abort parent dep-failure queue-clear dedupe orphaned-intent")
    assert {state for state in State if state.is_final} == words("success error cancelled")
    assert f"{State.PARKED_DEPS} {CancelReason.DEP_FAILURE!s}" == "parked:deps dep-failure"


def test_calls_and_fields():
    calls = "task handle find subscribe clear scope transaction check wait_all wait_one wait_n map open_join"
    assert words(f"{calls} workflow promise count errors resume cancel") <= set(
        dir(Vega(celery.Celery(set_as_current=False)))
    )
    assert words("snapshot steps get started when_cancelled cancel revoke events subscribe tree resume") <= set(
        dir(Handle)
    )
    assert words("task_id type state reason attempt at") <= {field.name for field in fields(Event)}
    read = "id name label meta state data error reason cause_id progress attempt parent_id root_id worker queue counts"
    assert words(f"{read} is_workflow is_promise is_held waits_for") <= {field.name for field in fields(Snapshot)}
    assert words("throttle throttle_key fair_key held_by") <= {field.name for field in fields(Snapshot)}
    of_a_step = "number name state value error traceback started_at finished_at is_reused undo_id"
    assert words(of_a_step) <= {field.name for field in fields(Step)}


def test_celerys_own_handlers_catch_ours():
    assert issubclass(Handle, AsyncResult)
    assert issubclass(vega_celery.TaskCancelled, celery.exceptions.TaskRevokedError)
    assert issubclass(vega_celery.JoinFailed, celery.exceptions.ChordError)
    assert issubclass(vega_celery.Aborted, BaseException)
    assert not issubclass(vega_celery.Aborted, Exception)
