"""The statements on workflows' records. A record changes only under its workflow's stripe."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Executable, bindparam, delete, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import CARRIED, DOUBTS, EARLIER, Answer, Call, CallKind, Ruling
from vega_celery.store.database import Database
from vega_celery.store.rows import Row
from vega_celery.store.schema import steps, tasks
from vega_celery.store.sql import insert_many
from vega_celery.store.unit_of_work import BYTES_PER_UNIT, UnitOfWork

_step = steps.c
_of_task = _step.task_id == bindparam("task")
_is_call = _of_task & (_step.number == bindparam("of_number"))
_calls = select(*(_step[name] for name in Call._fields))
_is_earlier = _step.number >= EARLIER
_ALL = _calls.where(_of_task, ~_is_earlier).order_by(_step.number)
_EARLIER = _calls.where(_of_task, _is_earlier).order_by(_step.number)
_ONE = _calls.where(_is_call)
_WITH_UNDOS = (
    _calls.where(_of_task, _step.number < bindparam("below"), _step.undo.is_not(None))
    .order_by(_step.number.desc())
    .limit(bindparam("most"))
)
_FATAL_WAIT = (
    _calls.where(_of_task, _step.ended_run, _step.kind == CallKind.WAIT.value, _step.saw == State.ERROR.value)
    .where(_step.number < CARRIED)
    .order_by(_step.number.desc())
    .limit(1)
)
_UNSUCCESSFUL_UNDOS = select(tasks.c.id).where(
    _of_task, tasks.c.id == _step.undo_id, tasks.c.state != State.SUCCESS.value
)
_CHANGE = update(steps).where(_is_call)
_ANSWER = _CHANGE.where(_step.answer == Answer.NONE.value).values(took=bindparam("now") - _step.at)
_REMOVE = delete(steps).where(_is_call)
_REMOVE_ALL = delete(steps).where(_of_task)
_is_among = _step.number.in_(bindparam("numbers", expanding=True))
_MARK = update(steps).where(_of_task, _is_among).values(ended_run=True)
_doubt = steps.alias("doubt").c
_last_doubt = select(func.max(_doubt.number)).where(
    _doubt.task_id == bindparam("task"), _doubt.kind == CallKind.DOUBT.value, _doubt.name == bindparam("of_name")
)
_RULE = update(steps).where(_of_task, _step.number == _last_doubt.scalar_subquery())
_PASS = update(steps).where(_of_task, _step.number < DOUBTS).values(ruling=Ruling.PASSED.value)
_EXPECTED = select(_step.number, func.coalesce(_step.key, _step.digest).label("own_key")).where(
    _of_task, _step.number >= CARRIED, _step.number < DOUBTS, _step.ruling.is_distinct_from(Ruling.PASSED.value)
)
_CHECKED = update(steps).where(_of_task, _is_among).values(ruling=Ruling.CHECKED.value)
_ERASE = update(steps).where(_of_task).values(value=None, undo=None, detail=None)
_ERASE_COPIES = _ERASE.where(_step.kind != CallKind.STEP.value)
_ERASE_UNDOS = update(steps).where(_of_task, _step.undo.is_not(None)).values(undo=None)

ANSWER_COLUMNS = ("answer", "value", "saw", "detail", "took")
"""What a second write of a call sets. It does so only if the call has no answer yet: an answer never changes."""


@cache
def _upsert(is_postgres: bool) -> Executable:
    new: Any = postgresql.insert(steps) if is_postgres else sqlite.insert(steps)
    statement: Executable = new.on_conflict_do_update(
        index_elements=[_step.task_id, _step.number],
        set_={name: new.excluded[name] for name in ANSWER_COLUMNS},
        where=_step.answer == Answer.NONE.value,
    )
    return statement


def read(database: Database, task_id: str) -> list[Call]:
    """The whole record, in order, with one statement."""
    return list(map(Call._make, database.all(_ALL, task=task_id)))


def of(work: UnitOfWork, row: Row) -> list[Call]:
    return list(map(Call._make, work.execute(_ALL, task=row.id)))


def earlier(work: UnitOfWork, row: Row) -> list[Call]:
    """The copy of the earlier attempt's record, numbered from 0."""
    calls = map(Call._make, work.execute(_EARLIER, task=row.id))
    return [call._replace(number=call.number - EARLIER) for call in calls]


def one(work: UnitOfWork, row: Row, number: int) -> Call:
    return Call._make(work.execute(_ONE, task=row.id, of_number=number).one())


def fatal_wait(work: UnitOfWork, row: Row) -> Call | None:
    """The latest wait for a task that failed, among the calls that ended the run."""
    return next(map(Call._make, work.execute(_FATAL_WAIT, task=row.id)), None)


def with_undos(work: UnitOfWork, row: Row, below: int, most: int) -> list[Call]:
    """The latest calls below that number which were given an undo, the latest first."""
    return list(map(Call._make, work.execute(_WITH_UNDOS, task=row.id, below=below, most=most)))


def unsuccessful_undos(work: UnitOfWork, row: Row) -> list[Row]:
    """The workflow's undos whose first run has not succeeded."""
    return list(work.rows(work.execute(_UNSUCCESSFUL_UNDOS, task=row.id).scalars()).values())


def write(work: UnitOfWork, row: Row, call: Call) -> None:
    """Adds the call, or gives it its answer. The carried call that it takes the place of is removed."""
    work.execute(_upsert(work.transaction.database.is_postgres), task_id=row.id, **call._asdict())
    if call.source is not None:
        remove(work, row, call.source)


def answer(work: UnitOfWork, row: Row, call: Call) -> None:
    """Gives a stored call the answer that `call` has."""
    given = {"answer": call.answer, "value": call.value, "saw": call.saw}
    work.execute(_ANSWER, task=row.id, of_number=call.number, now=work.now, **given)
    work.budget_left -= len(call.value or b"") // BYTES_PER_UNIT


def set_undo_id(work: UnitOfWork, row: Row, call: Call, undo_id: str) -> None:
    work.execute(_CHANGE, task=row.id, of_number=call.number, undo_id=undo_id)


def mark_ended_run(work: UnitOfWork, row: Row, numbers: Collection[int]) -> None:
    if numbers:
        work.execute(_MARK, task=row.id, numbers=list(numbers))


def rule(work: UnitOfWork, row: Row, name: str, ruling: Ruling) -> bool:
    """Rules on the latest doubt about a call of that name. False if there is none."""
    return work.execute(_RULE, task=row.id, of_name=name, ruling=ruling.value).rowcount > 0


def pass_all(work: UnitOfWork, row: Row) -> None:
    work.execute(_PASS, task=row.id)


def mark_checked(work: UnitOfWork, row: Row, sites: Mapping[str, str]) -> None:
    """Marks the carried calls that have these keys, and gives each its site."""
    numbers = defaultdict(list)
    for call in work.execute(_EXPECTED, task=row.id):
        if call.own_key in sites:
            numbers[sites[call.own_key]].append(call.number)
    for site, of_site in numbers.items():
        work.execute(_CHECKED, task=row.id, numbers=of_site, site=site)


def set_details(work: UnitOfWork, row: Row, calls: Iterable[Call]) -> None:
    for call in calls:
        work.execute(_CHANGE, task=row.id, of_number=call.number, detail=call.detail)


def remove(work: UnitOfWork, row: Row, number: int) -> None:
    work.execute(_REMOVE, task=row.id, of_number=number)


def replace_all(work: UnitOfWork, row: Row, calls: Sequence[Call]) -> None:
    work.execute(_REMOVE_ALL, task=row.id)
    if calls:
        columns = dict(zip(Call._fields, zip(*calls, strict=True), strict=True))
        insert_many(work.transaction.connection, steps, {"task_id": row.id}, columns)


def erase_for_success(work: UnitOfWork, row: Row) -> None:
    """Erases what only a replay or an undo needs: the copies of other tasks' values, and the undos' arguments."""
    work.execute(_ERASE_COPIES, task=row.id)
    if row.compensates:
        work.execute(_ERASE_UNDOS, task=row.id)


def erase_values(work: UnitOfWork, row: Row) -> None:
    work.execute(_ERASE, task=row.id)
