"""Reads of workflows' records for those who look on. Each is one statement, for any number of workflows."""

from collections.abc import Collection
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, Select, bindparam, case, exists, func, or_, select

from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import CARRIED, DOUBTS, STARTS, Answer, CallKind
from vega_celery.store.database import Database
from vega_celery.store.reads.overview import BRIEF_BYTES
from vega_celery.store.reads.task_reads import Found
from vega_celery.store.schema import steps, tasks
from vega_celery.store.sql import among, one_of

_LATEST = 3  # how many of the latest calls with each answer a folded record keeps
_SLOWEST = 2
MOST_NOTABLE = 2 * _LATEST + _SLOWEST + 1  # and the one call that may have no answer

_step = steps.c
_workflow = tasks.c
_target = tasks.alias("target").c
_is_step = _step.kind == CallKind.STEP.value
_has_error = one_of(_step.answer, [Answer.ERROR, Answer.UNSTORED])
_in_this_run = (_workflow.id == _step.task_id, _step.number < CARRIED)
# A task in the workflow's own tree has a line already, so a wait for it gets one only if it timed out.
_has_a_line = case(
    (
        _step.kind == CallKind.WAIT.value,
        (_has_error & _step.saw.is_(None))
        | ~exists().where(_target.id == _step.target, _target.root_id == _workflow.root_id).correlate(steps, tasks),
    ),
    (one_of(_step.kind, STARTS), _has_error),
    else_=one_of(_step.kind, [CallKind.STEP, CallKind.SLEEP]),
)
_TALLY = (
    select(
        _step.task_id, _step.kind, _step.answer, _workflow.state.label("workflow_state"), func.count().label("calls")
    )
    .where(among(_step.task_id), *_in_this_run, _has_a_line)
    .group_by(_step.task_id, _step.kind, _step.answer, _workflow.state)
)
_PLACES = select(*_step["task_id", "number", "kind", "name", "target", "undo_id"]).where(
    among(_step.task_id),
    _step.number < DOUBTS,
    or_(one_of(_step.kind, STARTS) & among(_step.target, "children"), among(_step.undo_id, "undos")),
)


@cache
def _calls(brief: bool) -> Select[Any]:
    """A brief call has no large value, and only the start of an error."""
    value: ColumnElement[Any] = _step.value
    error: ColumnElement[Any] = _step.value
    if brief:
        value = case((func.length(value) <= BRIEF_BYTES, value))
        error = func.substr(error, 1, BRIEF_BYTES, type_=LargeBinary)
    return (
        select(
            *_step["task_id", "number", "kind", "name", "answer", "target", "saw", "undo_id", "source"],
            *_step["until", "at", "took"],
            case((~_has_error, value)).label("result"),
            case((~_has_error, func.length(_step.value))).label("result_size"),
            case((_has_error, error)).label("error"),
            case((_is_step & (func.length(_step.detail) <= BRIEF_BYTES), _step.detail)).label("started"),
            _workflow.state.label("workflow_state"),
            _workflow.finished_at.label("workflow_finished_at"),
        )
        .where(*_in_this_run)
        .order_by(_step.task_id, _step.number)
    )


@cache
def _notable(brief: bool) -> Select[Any]:
    # A reused call, and one with no answer, took no time here.
    took = case((_is_step, func.coalesce(_step.took, 0)), else_=0)
    ranked = (
        select(
            _step.task_id,
            _step.number,
            func.row_number()
            .over(partition_by=(_step.task_id, _has_error, _step.answer == Answer.NONE.value), order_by=-_step.number)
            .label("latest"),
            func.row_number().over(partition_by=_step.task_id, order_by=(-took, _step.number)).label("slowest"),
        )
        .where(among(_step.task_id), *_in_this_run, _has_a_line)
        .subquery()
        .c
    )
    is_kept = (ranked.latest <= _LATEST) | (ranked.slowest <= _SLOWEST)
    return _calls(brief).where(_step.task_id == ranked.task_id, _step.number == ranked.number, is_kept)


def steps_of(database: Database, task_id: str) -> list[Found]:
    """The calls of `ctx.step`, in order."""
    return database.by_index(_calls(False).where(_step.task_id == task_id, _is_step))


def tally(database: Database, ids: Collection[str]) -> list[Found]:
    """Counts the calls that get a line in a tree: steps, sleeps, refused starts, and some waits."""
    return database.by_index(_TALLY, ids=ids)


def lines(database: Database, ids: Collection[str], brief: bool) -> list[Found]:
    """The calls that `tally` counts, in order."""
    return database.by_index(_calls(brief).where(among(_step.task_id), _has_a_line), ids=ids)


def notable_lines(database: Database, ids: Collection[str], brief: bool) -> list[Found]:
    """Of those calls: the latest that failed, the latest that succeeded, any with no answer, and the slowest steps."""
    return database.by_index(_notable(brief), ids=ids)


def places(database: Database, ids: Collection[str], children: Collection[str]) -> list[Found]:
    """The calls of these workflows that started one of `children`, or that one of them undoes."""
    return database.by_index(_PLACES, ids=ids, children=children, undos=children)


def has_seen_end(database: Database, task_id: str, target_id: str) -> bool:
    """Whether the workflow has waited for the target's end, or has looked at it since."""
    seen = select(_step.number).where(_step.task_id == task_id, _step.target == target_id, _step.saw.is_not(None))
    return bool(database.by_index(seen.limit(1)))


def last_fatal(database: Database, task_id: str) -> Found | None:
    """The latest failed call among those that ended the run."""
    fatal = _calls(True).where(_step.task_id == task_id, _step.ended_run, _has_error)
    return next(iter(database.by_index(fatal.order_by(None).order_by(_step.number.desc()).limit(1))), None)


def _first_few(found: Select[Any], order: ColumnElement[Any]) -> Select[Any]:
    """The first `most` rows of each workflow, each with the number of that workflow's rows in `of`."""
    ranked = found.add_columns(
        func.row_number().over(partition_by=_step.task_id, order_by=order).label("rank"),
        func.count().over(partition_by=_step.task_id).label("of"),
    ).subquery()
    return select(ranked).where(ranked.c.rank <= bindparam("most")).order_by(ranked.c.task_id, ranked.c.rank)


def without_undo(database: Database, ids: Collection[str], most: int) -> list[Found]:
    """Steps that were given an undo and got none: they were cut short, or their value could not be stored."""
    # Below `undone_from` a step with no value has yet to get its turn, and gets its undo if that needs no value.
    has_had_its_turn = ~_workflow.compensates | (_step.number >= _workflow.undone_from)
    found = select(*_step["task_id", "number", "kind", "name", "answer", "target"]).where(
        among(_step.task_id),
        _workflow.id == _step.task_id,
        _is_step,
        _step.undo.is_not(None),
        _step.undo_id.is_(None),
        (_step.answer == Answer.NONE.value) | ((_step.answer == Answer.UNSTORED.value) & has_had_its_turn),
    )
    return database.by_index(_first_few(found, _step.number), ids=ids, most=most)


def failed_undos(database: Database, ids: Collection[str], most: int) -> list[Found]:
    """The calls whose undo failed or was cancelled, unless a resumed run of it has succeeded.

    `run_id` is the undo's latest run.
    """
    undo = tasks.alias("undo").c
    later = tasks.alias("later").c
    runs = (
        select(_step.task_id, _step.number, undo.id, undo.state, undo.resumed_id)
        .where(among(_step.task_id), undo.id == _step.undo_id, one_of(undo.state, [State.ERROR, State.CANCELLED]))
        .cte("runs", recursive=True)
    )
    resumed = select(runs.c.task_id, runs.c.number, later.id, later.state, later.resumed_id)
    run = runs.union_all(resumed.where(later.id == runs.c.resumed_id)).c
    found = select(*_step["task_id", "number", "kind", "name", "target", "undo_id"], run.id.label("run_id")).where(
        _step.task_id == run.task_id,
        _step.number == run.number,
        run.state != State.SUCCESS.value,
        ~exists().where(_target.id == run.resumed_id),
    )
    return database.by_index(_first_few(found, -_step.number), ids=ids, most=most)
