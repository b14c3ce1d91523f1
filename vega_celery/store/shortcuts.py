"""One PostgreSQL statement each for the commonest start, claim and success, and for a workflow's step.

Each shortcut does what the settle step would, and only in a case where nothing else follows. In any other case it
changes nothing, and the caller goes on to the settle step. The tree's stripe is taken shared, so shortcuts wait for
the settle step and not for each other. All that they test is on the rows that they lock, which PostgreSQL reads again
after a wait.
"""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Boolean, Double, Integer, literal_column

from vega_celery.lifecycle import values
from vega_celery.lifecycle.columns import DEFAULTS
from vega_celery.lifecycle.drafts import Draft, Merge, Phase, Role
from vega_celery.lifecycle.jobs import Job
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.workflows import Answer, Call
from vega_celery.store import rules
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.database import Database, stripe_of
from vega_celery.store.flow.claim_log import NUMBERS_A_SECOND
from vega_celery.store.losses import SUSPECT_FROM
from vega_celery.store.outbox import StoredMessage
from vega_celery.store.parcels import Carried, Parcel
from vega_celery.store.schema import steps, tasks
from vega_celery.store.sql import POSTGRES_NOW
from vega_celery.store.templates import assignments, run, sql
from vega_celery.store.workflows import ANSWER_COLUMNS

_t = tasks.alias("t").c
_at = literal_column("at", Double)
_SQL_TYPES = {str: "text", int: "int", float: "float8", bool: "bool", bytes: "bytea"}

_CLAIMED = assignments(
    rules.claimed(_t, _at, Claimant._make(literal_column(f"%({name})s") for name in Claimant._fields))
)
_ENDED = assignments(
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
_IS_THROTTLED = sql(rules.is_throttled(_t))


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

_CAN_END_ALONE = f"t.state = 'running' AND {sql(rules.has_no_consequence(_t))} AND {_NO_SWEEP}"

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


def _arrive(given: str, is_given: str, may_count: str, counted: str, returned: str = "") -> str:
    """The statement that ends branches of one join, if `counted` counts them in the join's row.

    It locks the stripe (which `at > 0` forces first), then the branches, then their join. Of the branches that it
    could lock, all end or none.
    """
    return f"""
WITH {_LOCKED},
given AS MATERIALIZED (
    SELECT own.*, live.* FROM clock, {given} AS own (id, epoch, result, progress),
    LATERAL (
        SELECT branch, branch_name FROM {{tasks}} t
        WHERE t.id = own.id AND t.live_epoch = own.epoch AND {_CAN_END_ALONE} AND at > 0 FOR UPDATE) live
    WHERE (SELECT {may_count} FROM {{tasks}} t WHERE id = %(join)s)),
{counted},
ended AS (
    UPDATE {{tasks}} t SET {_SUCCESS}
    FROM clock, given, counted WHERE t.id = given.id AND t.id = {is_given}
    RETURNING t.id, t.attempt, at),
{returned or _NOTED}"""


_ONE = ("(SELECT %(id)s::text, %(epoch)s::int8, %(result)s::bytea, %(progress)s::bytea)", "%(id)s::text")
_MANY = (
    "unnest(%(id)s::text[], %(epoch)s::int8[], %(result)b::bytea[], %(progress)b::bytea[])",
    "ANY(%(id)s::text[])",
)
_COUNTED = """counted AS (
    UPDATE {tasks} SET succeeded = succeeded + size, slack = slack - size
    FROM (SELECT count(*) AS size FROM given) arrivals
    WHERE id = %(join)s AND size > 0 AND slack >= size RETURNING 1)"""
_ARRIVE_ONE = _arrive(*_ONE, "slack > 0", _COUNTED)
_ARRIVE_MANY = _arrive(*_MANY, "slack > 0", _COUNTED)

# Only for a narrow join: after a wait for the join's row, PostgreSQL sets up the whole plan again.
_MOST_MERGED = 16  # branches
_MOST_MERGED_BYTES = 16 << 10  # of each
# The fields of a `Plan` that make no difference once every branch has succeeded, and the two that are read here.
_HARMLESS = "ARRAY['tolerate', 'cancel_rest', 'deadline', 'backup_after', 'is_fed', 'merge', 'then_takes_value']"
# The join lacks one success, and then has only to queue its own row as its `then`.
_CAN_FIRE = f"""t.succeeded + 1 = t.total AND t.total <= {_MOST_MERGED}
        AND t.phase = '{Phase.WAITING.value}' AND t.state = '{State.PARKED_DEPS.value}' AND t.reason IS NULL
        AND NOT t.is_open AND t.likeness IS NULL AND NOT ({sql(rules.needs_pass(_t))})
        AND t.app IS NOT DISTINCT FROM %(app)s::text AND {_is_not_paused("t.queue")}
        AND t.plan::jsonb - {_HARMLESS} = jsonb_build_object('runs_then', true)
        AND coalesce(t.plan::jsonb ->> 'merge', '') IN ('', '{Merge.LIST.value}', '{Merge.DICT.value}')"""
_TAKES_VALUE = "t.plan::jsonb -> 'then_takes_value' IS NOT NULL"
_FIRED = {
    "phase": f"'{Phase.DECIDED.value}'",
    "state": f"'{State.QUEUED.value}'",
    "takes_input": _TAKES_VALUE,
    "input": f"""CASE WHEN {_TAKES_VALUE} THEN
            CASE WHEN t.named THEN '{values.DICT.decode()}'::bytea ELSE '{values.LIST.decode()}' END
            || (SELECT packed FROM merged) END""",
    "sent_at": "at",
    **dict.fromkeys(("wake_at", "due_at", "backoff"), "NULL"),
}
_WHOLE_SHAPES = ", ".join(
    f"'{shape.decode()}'" for shape in (values.NONE, values.PLAIN, values.PLAIN_DICT, *values.MERGED)
)
# `merged` is `values.pack`, and is read only for a last arrival. It sees the statement's snapshot, so if another
# branch has arrived since, `size` falls short, and the settle step fires the join. The subquery hides the join's id
# from the planner. Beside a huge join, a plan made for that id looks cheaper, and one would be made at each arrival.
_COUNTED_OR_FIRED = f"""merged AS MATERIALIZED (
    SELECT count(*) AS size,
        string_agg(int4send(length(name)) || int4send(length(body)) || name || body, '' ORDER BY branch) AS packed
    FROM (
        SELECT branch, branch_name, result FROM given UNION ALL
        SELECT branch, branch_name, result FROM {{tasks}}
        WHERE parent_id = (SELECT %(join)s::text) AND branch < {_MOST_MERGED}
            AND role = '{Role.BRANCH.value}' AND state = 'success' AND reason IS NULL) parts,
    LATERAL (SELECT convert_to(coalesce(branch_name, ''), 'UTF8') AS name, coalesce(result, '') AS body) part
    WHERE length(body) <= {_MOST_MERGED_BYTES} AND substring(body FOR 1) IN ({_WHOLE_SHAPES})),
counted AS (
    UPDATE {{tasks}} t SET succeeded = succeeded + 1, slack = greatest(slack - 1, 0),
        {", ".join(f"{name} = CASE WHEN slack > 0 THEN t.{name} ELSE {value} END" for name, value in _FIRED.items())}
    FROM clock WHERE t.id = %(join)s AND EXISTS (SELECT FROM given)
        AND CASE WHEN slack > 0 THEN true WHEN {_CAN_FIRE} THEN t.total = (SELECT size FROM merged) END
    RETURNING t.state, t.attempt, {", ".join(f"t.{name}" for name in StoredMessage._fields)})"""
_ARRIVE_OR_FIRE = _arrive(
    *_ONE,
    "slack > 0 OR succeeded + 1 = total",
    _COUNTED_OR_FIRED,
    f"""noted AS (
    INSERT INTO {{events}} (task_id, what, attempt, at)
    SELECT id, 'success', attempt, at FROM ended UNION ALL
    SELECT counted.id, state, counted.attempt, at FROM ended, counted WHERE state = 'queued')
SELECT ended.id, {", ".join(f"counted.{name}" for name in StoredMessage._fields)}
FROM ended LEFT JOIN counted ON state = 'queued'""",
)

# As `parcels.claim` for a parcel whose message is still on its way, and of which some will be left.
_CLAIM_FROM_PARCEL = f"""
WITH {_LOCKED},
parcel AS MATERIALIZED (
    SELECT task_id, low, low + %(most)s::int AS cut, at FROM {{parcels}} own, clock
    WHERE id = %(parcel)s AND high - low > %(least)s::int AND at > 0
        AND {_is_not_paused("ANY(ARRAY[own.queue, %(queue)s])")}
    FOR UPDATE OF own),
claimed AS (
    UPDATE {{tasks}} t SET state = 'running', {_CLAIMED} FROM clock
    WHERE t.parent_id = (SELECT task_id FROM parcel) AND t.rides AND t.state = 'queued' AND {_NO_SWEEP}
        AND t.branch >= (SELECT low FROM parcel) AND t.branch < (SELECT cut FROM parcel)
    RETURNING at, {", ".join((*Claim._fields, *Carried._fields))}),
shortened AS (
    UPDATE {{parcels}} SET low = (SELECT cut FROM parcel) WHERE id = %(parcel)s AND EXISTS (SELECT FROM claimed)),
noted AS (INSERT INTO {{events}} (task_id, what, attempt, at) SELECT id, 'running', attempt, at FROM claimed)
SELECT (SELECT cut FROM parcel), {", ".join((*Claim._fields, *Carried._fields))} FROM claimed ORDER BY branch"""


_RECORDED = assignments(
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
    found = run(database, _START, {**columns, "in_queue": draft.queue}, tuple(columns))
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
    found = run(database, _NEW_TREE, given, tuple(names))
    return float(found[0][0]) if found else None


def claim(
    database: Database, task_id: str, epoch: int, stripe: int, by: Claimant, has_throttle: bool = False
) -> Claim | None:
    """None if the shortcut does not apply, and the settle step must decide."""
    if not database.is_postgres:
        return None
    given = {"id": task_id, "epoch": epoch, "stripe": stripe, **by._asdict()}
    found = run(database, _CLAIM_THROTTLED if has_throttle else _CLAIM, given)
    return Claim._make(found[0]) if found else None


def claim_from_parcel(
    database: Database, parcel: Parcel, most: int, by: Claimant, whole: int
) -> tuple[list[tuple[Claim, Carried]], list[Parcel]] | None:
    """What `parcels.claim` gives for a parcel that was not delivered. None if that must decide."""
    least = max(most, whole)
    if not database.is_postgres or (parcel.high or 0) - (parcel.low or 0) <= least:
        return None
    given = {"parcel": parcel.id, "stripe": parcel.stripe, "most": most, "least": least, **by._asdict()}
    found = run(database, _CLAIM_FROM_PARCEL, given)
    if not found:
        return None
    cut = -len(Carried._fields)
    return [(Claim._make(row[1:cut]), Carried._make(row[cut:])) for row in found], [parcel._replace(low=found[0][0])]


def succeed(
    database: Database,
    successes: Sequence[tuple[Claim, bytes | None, bytes | None]],
    is_reported: bool = False,
    to_send: list[StoredMessage] | None = None,
) -> set[str]:
    """Takes (claim, result, progress) of one task, or of branches of one join. Returns the ids that it ended.

    With `to_send`, a branch may also fire its join, and the message of the join's `then` is added there.
    """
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
    elif first.role != Role.BRANCH:
        template = _SUCCEED
    elif to_send is not None and _may_fire(first, given["result"]):
        template = _ARRIVE_OR_FIRE
        given["app"] = database.app.id
    else:
        template = _ARRIVE_ONE
    found = run(database, template, given)
    if to_send is not None and found and any(found[0][1:]):
        to_send.append(StoredMessage._make(found[0][1:]))
    return {row[0] for row in found}


def _may_fire(branch: Claim, result: bytes | None) -> bool:
    return (branch.branch or 0) < _MOST_MERGED and len(result or b"") <= _MOST_MERGED_BYTES


def record(database: Database, claim: Claim, call: Call) -> bool:
    """Records a workflow's call that changes no task. False if the settle step must do it."""
    if not database.is_postgres or call.source is not None:
        return False
    given = {"task_id": claim.id, "epoch": claim.epoch, "stripe": claim.stripe, **call._asdict()}
    given |= {"has_undo": call.undo is not None, "is_progress": call.is_progress}
    return bool(run(database, _RECORD, given))
