"""The claims that count against each throttle key.

A claim is allowed if the claim `rate.claims` numbers before it is more than a period old. Of any `rate.claims + 1`
claims, two have numbers a multiple of that apart, so no period holds them all. A claim takes its number under the lock
of its key's row in `vega_last_claims`.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Connection,
    Executable,
    Text,
    bindparam,
    cast,
    func,
    insert,
    select,
    update,
)

from vega_celery.lifecycle.flow import Rate
from vega_celery.store import leftovers
from vega_celery.store.database import Database
from vega_celery.store.schema import claim_log, last_claims
from vega_celery.store.sql import DIALECTS

NUMBERS_A_SECOND = 1_000_000
"""A key's first number is the time in these units, so a key that was pruned never uses a number again."""

_log = claim_log.c
_key = bindparam("key", type_=_log.throttle_key.type)
_LOCK = {
    name: dialect.insert(last_claims)
    .values(throttle_key=_key, number=bindparam("first"), at=0, until=0)
    .on_conflict_do_update(index_elements=["throttle_key"], set_={"number": last_claims.c.number})
    .returning(*last_claims.c["number", "at", "until"])
    for name, dialect in DIALECTS.items()
}
_TIME = select(_log.at).where(_log.throttle_key == _key, _log.number == bindparam("earlier"))
_SET_LAST = update(last_claims).where(last_claims.c.throttle_key == _key)
_ADD = insert(claim_log).values(throttle_key=_key)
_PRUNE = [leftovers.deletion(table, table.c.until <= bindparam("cutoff")) for table in (claim_log, last_claims)]


class Span(NamedTuple):
    """`size` of a key's claims, beginning `back` claims from the end of its log."""

    throttle_key: str
    back: int
    size: int


def add(connection: Connection, key: str, rate: Rate, at: float) -> float | None:
    """Logs a claim if the rate allows one. If not, returns the time after which it will."""
    last = connection.execute(_LOCK[connection.dialect.name], {"key": key, "first": int(at * NUMBERS_A_SECOND)}).one()
    number = last.number + 1
    earlier_at = connection.scalar(_TIME, {"key": key, "earlier": number - rate.claims})
    if earlier_at is not None and earlier_at + rate.period >= at:
        return float(earlier_at + rate.period)
    # The key's slowest rate is judged by all its claims, so each is kept for as long as the one before it.
    claim = {"key": key, "number": number, "at": at, "until": at + max(last.until - last.at, rate.period)}
    connection.execute(_SET_LAST, claim)
    connection.execute(_ADD, claim)
    return None


def times(connection: Connection, spans: Sequence[Span]) -> dict[tuple[str, int], float]:
    """The times of the spans' claims, by key and by how far back each is. The last claim is 1 back."""
    if not spans:
        return {}
    dialect = connection.dialect.name
    columns = dict(zip(Span._fields, map(list, zip(*spans, strict=True)), strict=True))
    found = connection.execute(_times(dialect), {"spans": json.dumps(spans)} if dialect == "sqlite" else columns)
    return {(key, back): at for key, back, at in found}


@cache
def _times(dialect: str) -> Executable:
    given: list[Any]
    if dialect == "sqlite":
        each = func.json_each(bindparam("spans")).table_valued("value").c.value
        given = [func.json_extract(each, f"$[{index}]") for index in range(len(Span._fields))]
    else:
        kinds = zip(Span._fields, (Text, BigInteger, BigInteger), strict=True)
        given = [func.unnest(cast(bindparam(name), ARRAY(kind))) for name, kind in kinds]
    span = select(*(column.label(name) for column, name in zip(given, Span._fields, strict=True))).subquery("span").c
    last = select(func.max(_log.number)).where(_log.throttle_key == span.throttle_key).scalar_subquery()
    ends = select(*span, (last + 1).label("next")).cte("ends").prefix_with("MATERIALIZED").c
    first = ends.next - ends.back
    return select(_log.throttle_key, ends.next - _log.number, _log.at).where(
        _log.throttle_key == ends.throttle_key, _log.number >= first, _log.number < first + ends.size
    )


def prune(database: Database, cutoff: float) -> None:
    for statement in _PRUNE:
        leftovers.delete_all(database, statement, cutoff=cutoff)
