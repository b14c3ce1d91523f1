"""One PostgreSQL statement each for the commonest start, claim and success, and for a workflow's step.

Each shortcut does what the settle step would, and only in a case where nothing else follows. In any other case it
changes nothing, and the caller goes on to the settle step. The tree's stripe is taken shared, so shortcuts wait for
the settle step and not for each other. All that they test is on the rows that they lock, which PostgreSQL reads again
after a wait.

The statements are templates: `_statement` fills in `{tasks}` and the like, and the driver fills in `%(name)s`.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Boolean, ColumnElement, Double, Integer, literal, literal_column
from sqlalchemy.dialects.postgresql.base import PGDialect

from vega_celery.lifecycle.columns import DEFAULTS
from vega_celery.lifecycle.drafts import Draft, Role
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import Answer, Call
from vega_celery.store import rules
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.connections.raw import script_result
from vega_celery.store.database import Database, stripe_of
from vega_celery.store.flow.claim_log import NUMBERS_A_SECOND
from vega_celery.store.losses import SUSPECT_FROM
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.schema import steps, tasks
from vega_celery.store.sql import POSTGRES_NOW
from vega_celery.store.workflows import ANSWER_COLUMNS

_t = tasks.alias("t").c
_at = literal_column("at", Double)
_SQL_TYPES = {str: "text", int: "int", float: "float8", bool: "bool", bytes: "bytea"}


def _sql(expression: Any) -> str:
    """A rule of `store/rules.py`, as text."""
    element = expression if isinstance(expression, ColumnElement) else literal(expression)
    return str(element.compile(dialect=PGDialect(paramstyle="named"), compile_kwargs={"literal_binds": True}))  # type: ignore[no-untyped-call]


def _assignments(columns: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {_sql(value)}" for name, value in columns.items())


_CLAIMED = _assignments(
    rules.claimed(_t, _at, Claimant._make(literal_column(f"%({name})s") for name in Claimant._fields))
)
_ENDED = _assignments(
    {
        **rules.ended(_at),
        **rules.erased_arguments(_t, State.SUCCESS.value, _t.keeps_payload),
        "report_at": rules.report_at(_t, _at, literal_column("%(report_delay)s::float8", Double)),
    }
)

# The clock is selected from `locked`, so whatever uses `at` has waited for the stripe.
_LOCKED = f"""
locked AS MATERIALIZED (SELECT pg_advisory_xact_lock_shared(%(space)s, %(stripe)s)),
clock AS MATERIALIZED (SELECT {POSTGRES_NOW} AS at FROM locked)"""


def _is_not_paused(queues: str) -> str:
    return f"NOT EXISTS (SELECT FROM {{pauses}} p WHERE p.queue = {queues})"


_START = f"""
WITH clock AS MATERIALIZED (SELECT {POSTGRES_NOW} AS at),
new AS (
    INSERT INTO {{tasks}} (state, created_at, sent_at, {{names}}) SELECT 'queued', at, at, {{values}} FROM clock
    WHERE {_is_not_paused("%(in_queue)s")}
    ON CONFLICT (id) DO NOTHING RETURNING id, sent_at),
noted AS (
    INSERT INTO {{events}} (task_id, what, attempt, at)
    SELECT id, unnest('{{{{idle,queued}}}}'::text[]), 0, sent_at FROM new)
SELECT sent_at FROM new"""

# The rows were made with a clock that stood at 0, so their `sent_at` is 0 or NULL, and `at` is added to it.
_NEW_TREE = f"""
WITH clock AS MATERIALIZED (SELECT {POSTGRES_NOW} AS at),
new AS (
    INSERT INTO {{tasks}} (created_at, sent_at, {{names}})
    SELECT at, at + sent_at, {{names}} FROM clock, json_populate_recordset(NULL::{{tasks}}, %(rows)s::json)
    WHERE {_is_not_paused("ANY(%(queues)s::text[])")}
    ON CONFLICT (id) DO NOTHING RETURNING created_at),
noted AS (
    INSERT INTO {{events}} (task_id, what, attempt, at)
    SELECT task_id, what, attempt, (SELECT at FROM clock)
    FROM json_populate_recordset(NULL::{{events}}, %(events)s::json) WHERE EXISTS (SELECT FROM new))
SELECT created_at FROM new LIMIT 1"""

# No deferred cancel can be on its way to the row.
_NO_SWEEP = f"""(t.parent_id IS NULL OR NOT EXISTS (
        SELECT FROM {{deferred}} d WHERE d.root_id = t.root_id AND d.job = {Job.SWEEP.value}))"""

# `sent_at + 1 > 0` means that `sent_at` is set. Written so, it keeps the planner off the partial index on `sent_at`,
# and the id finds the row.
_CAN_BE_CLAIMED = f"""id = %(id)s AND state = 'queued' AND epoch = %(epoch)s AND sent_at + 1 > 0
        AND coalesce(shared_losses, 0) < {SUSPECT_FROM} AND {_NO_SWEEP}
        AND {_is_not_paused("ANY(ARRAY[t.queue, %(queue)s])")}"""
_IS_THROTTLED = _sql(rules.is_throttled(_t))


def _claim(before: str, clock: str, is_allowed: str) -> str:
    return f"""
WITH {_LOCKED},{before}
claimed AS (
    UPDATE {{tasks}} t SET state = 'running', {_CLAIMED}
    FROM {clock} WHERE {_CAN_BE_CLAIMED} AND {is_allowed}
    RETURNING at, {", ".join(Claim._fields)}),
noted AS (INSERT INTO {{events}} (task_id, what, attempt, at) SELECT id, 'running', attempt, at FROM claimed)
SELECT {", ".join(Claim._fields)} FROM claimed"""


_CLAIM = _claim("", "clock", f"NOT ({_IS_THROTTLED})")

# As `claim_log.add`. `latest` is the key's row as it is once locked, and the time is read only then. The subqueries see
# the statement's snapshot, so a claim that is newer than that is left to the settle step to judge by.
_LOGGED = f"""
wanted AS MATERIALIZED (
    SELECT throttle_key AS key, throttle_claims AS claims, throttle_period AS period, at FROM {{tasks}} t, clock
    WHERE {_CAN_BE_CLAIMED} AND {_IS_THROTTLED} FOR UPDATE OF t),
numbered AS (
    INSERT INTO {{last_claims}} AS latest (throttle_key, number, at, until)
    SELECT key, at * {NUMBERS_A_SECOND}, at, at + period FROM wanted
    ON CONFLICT (throttle_key) DO UPDATE SET (number, at, until) = (
        SELECT latest.number + 1, locked_at, locked_at + greatest(latest.until - latest.at, period)
        FROM wanted, (SELECT {POSTGRES_NOW} AS locked_at OFFSET 0) now)
    WHERE (
        SELECT latest.number + 1 - claims <= (SELECT number FROM {{last_claims}} WHERE throttle_key = key)
            AND coalesce((
                SELECT earlier.at + period < {POSTGRES_NOW} FROM {{claim_log}} earlier
                WHERE earlier.throttle_key = key AND earlier.number = latest.number + 1 - claims), true)
        FROM wanted)
    RETURNING throttle_key, number, at, until),
logged AS (INSERT INTO {{claim_log}} (throttle_key, number, at, until) SELECT * FROM numbered),
granted AS MATERIALIZED (SELECT coalesce((SELECT at FROM numbered), at) AS at FROM clock),"""
_CLAIM_THROTTLED = _claim(_LOGGED, "granted", f"(EXISTS (SELECT FROM numbered) OR NOT ({_IS_THROTTLED}))")

_CAN_END_ALONE = f"t.state = 'running' AND {_sql(rules.has_no_consequence(_t))} AND {_NO_SWEEP}"

_SUCCESS = f"""state = 'success', result = given.result, progress = coalesce(given.progress, t.progress),
        settled_epoch = t.live_epoch, live_epoch = NULL, {_ENDED}"""

_NOTED = """
noted AS (INSERT INTO {events} (task_id, what, attempt, at) SELECT id, 'success', attempt, at FROM ended)
SELECT id FROM ended"""

_SUCCEED = f"""
WITH {_LOCKED},
ended AS (
    UPDATE {{tasks}} t SET {_SUCCESS}
    FROM clock, (SELECT %(result)s::bytea AS result, %(progress)s::bytea AS progress) given
    WHERE t.id = %(id)s AND t.live_epoch = %(epoch)s AND t.role <> 'branch' AND {_CAN_END_ALONE}
    RETURNING t.id, t.attempt, at),{_NOTED}"""


def _arrive(given: str, is_given: str) -> str:
    """The statement that ends branches of one join and counts them, if the join's `slack` covers them all.

    It locks the stripe (which `at > 0` forces first), then the branches, then their join. Of the branches that it
    could lock, all end or none.
    """
    return f"""
WITH {_LOCKED},
given AS MATERIALIZED (
    SELECT own.* FROM clock, {given} AS own (id, epoch, result, progress),
    LATERAL (
        SELECT FROM {{tasks}} t WHERE t.id = own.id AND t.live_epoch = own.epoch AND {_CAN_END_ALONE} AND at > 0
        FOR UPDATE) live
    WHERE (SELECT slack FROM {{tasks}} WHERE id = %(join)s) > 0),
counted AS (
    UPDATE {{tasks}} SET succeeded = succeeded + size, slack = slack - size
    FROM (SELECT count(*) AS size FROM given) arrivals
    WHERE id = %(join)s AND size > 0 AND slack >= size RETURNING 1),
ended AS (
    UPDATE {{tasks}} t SET {_SUCCESS}
    FROM clock, given, counted WHERE t.id = given.id AND t.id = {is_given}
    RETURNING t.id, t.attempt, at),{_NOTED}"""


_ARRIVE_ONE = _arrive("(SELECT %(id)s::text, %(epoch)s::int8, %(result)s::bytea, %(progress)s::bytea)", "%(id)s::text")
# `%(name)b` has psycopg send the array in binary. For psycopg2, `_statement` turns it into `%(name)s`.
_ARRIVE_MANY = _arrive(
    "unnest(%(id)s::text[], %(epoch)s::int8[], %(result)b::bytea[], %(progress)b::bytea[])", "ANY(%(id)s::text[])"
)


_RECORDED = _assignments(
    rules.recorded(
        _t,
        literal_column("%(number)s::int", Integer),
        *(literal_column(f"%({name})s", Boolean) for name in ("has_undo", "is_progress")),
    )
)
_CALL_VALUES = {
    name: f"%({name})s::{_SQL_TYPES[steps.c[name].type.python_type]}" for name in ("task_id", *Call._fields)
} | {"at": "at - coalesce(%(took)s::float8, 0)"}

# A lost claim, a cancel and a carried call are all left to the settle step.
_RECORD = f"""
WITH {_LOCKED},
fenced AS (
    UPDATE {{tasks}} t SET {_RECORDED}
    FROM clock WHERE t.id = %(task_id)s AND t.live_epoch = %(epoch)s AND t.reason IS NULL AND {_NO_SWEEP}
    RETURNING at),
written AS (
    INSERT INTO {{steps}} AS s ({", ".join(_CALL_VALUES)}) SELECT {", ".join(_CALL_VALUES.values())} FROM fenced
    ON CONFLICT (task_id, number) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in ANSWER_COLUMNS)}
    WHERE s.answer = '{Answer.NONE.value}')
SELECT at FROM fenced"""


def start(database: Database, task_id: str, draft: Draft) -> StoredMessage | None:
    """Starts a root task that waits for nothing. No other transaction can know of its tree, so none is locked."""
    stripe = stripe_of(task_id)
    columns = {**draft.columns(), "id": task_id, "root_id": task_id, "stripe": stripe, "app": database.app.id}
    found = _run(database, _START, {**columns, "in_queue": draft.queue}, tuple(columns))
    if not found:
        return None
    return StoredMessage(
        id=task_id,
        name=draft.name,
        epoch=0,
        stripe=stripe,
        retries=draft.retries,
        parent_id=None,
        root_id=task_id,
        queue=draft.queue,
        priority=draft.priority,
        sent_at=found[0][0],
        payload=draft.payload,
        options=draft.options,
        canvas=draft.canvas,
    )


def write_new_tree(database: Database, rows: list[dict[str, Any]], events: list[dict[str, Any]]) -> float | None:
    """Writes rows with random ids, all or none. Returns the time.

    Returns None if one of their queues is paused, or if an earlier try had written them.
    """
    names = sorted({name for row in rows for name in row} - {"created_at", "sent_at"})
    defaults = {name: DEFAULTS[name] for name in names}
    stored = json.dumps([defaults | row for row in rows], ensure_ascii=False, default=lambda blob: f"\\x{blob.hex()}")
    queues = list({row.get("queue") or "" for row in rows})
    given = {"rows": stored, "events": json.dumps(events, ensure_ascii=False), "queues": queues}
    found = _run(database, _NEW_TREE, given, tuple(names))
    return float(found[0][0]) if found else None


def claim(
    database: Database, task_id: str, epoch: int, stripe: int, by: Claimant, has_throttle: bool = False
) -> Claim | None:
    """None if the shortcut does not apply, and the settle step must decide."""
    if not database.is_postgres:
        return None
    given = {"id": task_id, "epoch": epoch, "stripe": stripe, **by._asdict()}
    found = _run(database, _CLAIM_THROTTLED if has_throttle else _CLAIM, given)
    return Claim._make(_with_bytes(found[0])) if found else None


def succeed(
    database: Database,
    successes: Sequence[tuple[Claim, bytes | None, bytes | None]],
    is_reported: bool = False,
) -> set[str]:
    """Takes (claim, result, progress) of one task, or of branches of one join. Returns the ids that it ended."""
    if not database.is_postgres or not successes:
        return set()
    first = successes[0][0]
    rows = [(claim.id, claim.epoch, result, progress) for claim, result, progress in successes]
    columns = rows[0] if len(rows) == 1 else [list(column) for column in zip(*rows, strict=True)]
    given: dict[str, Any] = dict(zip(("id", "epoch", "result", "progress"), columns, strict=True))
    report_delay = rules.report_delay(database.lease, is_taken=True, is_made=is_reported)
    given |= {"join": first.parent_id, "stripe": first.stripe, "report_delay": report_delay}
    if len(rows) > 1:
        template = _ARRIVE_MANY
    elif first.role == Role.BRANCH:
        template = _ARRIVE_ONE
    else:
        template = _SUCCEED
    return {task_id for (task_id,) in _run(database, template, given)}


def record(database: Database, claim: Claim, call: Call) -> bool:
    """Records a workflow's call that changes no task. False if the settle step must do it."""
    if not database.is_postgres or call.source is not None:
        return False
    given = {"task_id": claim.id, "epoch": claim.epoch, "stripe": claim.stripe, **call._asdict()}
    given |= {"has_undo": call.undo is not None, "is_progress": call.is_progress}
    return bool(_run(database, _RECORD, given))


def _with_bytes(row: Sequence[Any]) -> list[Any]:
    """psycopg2 returns `bytea` as a memoryview."""
    return [bytes(value) if isinstance(value, memoryview) else value for value in row]


def _run(database: Database, template: str, parameters: dict[str, Any], names: tuple[str, ...] = ()) -> list[Any]:
    statement = _statement(template, database.prefix, database.url.get_driver_name(), names)
    parameters["space"] = database.lock_space
    return database.run(lambda connection: script_result(connection, statement, parameters))


@lru_cache(maxsize=256)
def _statement(template: str, prefix: str, driver: str, names: tuple[str, ...]) -> str:
    prefix = prefix.replace("%", "%%")
    if driver != "psycopg":
        template = template.replace(")b", ")s")
    return template.format(
        tasks=f"{prefix}vega_tasks",
        events=f"{prefix}vega_events",
        steps=f"{prefix}vega_steps",
        pauses=f"{prefix}vega_pauses",
        claim_log=f"{prefix}vega_claim_log",
        last_claims=f"{prefix}vega_last_claims",
        deferred=f"{prefix}vega_deferred",
        names=", ".join(f'"{name}"' for name in names),
        values=", ".join(f"%({name})s" for name in names),
    )
