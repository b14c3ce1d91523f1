"""The claims that count against each throttle key.

A claim is allowed if the claim `rate.claims` numbers before it is more than a period old. Of any `rate.claims + 1`
claims, two have numbers a multiple of that apart, so no period holds them all. The primary key gives each number to one
claim, so no lock is needed.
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
    delete,
    func,
    select,
    tuple_,
)

from vega_celery.lifecycle.flow import Rate
from vega_celery.store.database import Database
from vega_celery.store.schema import claim_log
from vega_celery.store.sql import insert_new

_PRUNED_AT_ONCE = 2000

_log = claim_log.c
_of_key = _log.throttle_key == bindparam("key")
_last = select(claim_log).where(_of_key).order_by(_log.number.desc()).limit(1).subquery("latest").c
_LAST = select(
    _last.number,
    (_last.until - _last.at).label("keeps"),
    select(_log.at).where(_of_key, _log.number == _last.number + 1 - bindparam("claims")).scalar_subquery().label("at"),
)
_ADD = {
    name: statement.returning(_log.number)  # type: ignore[attr-defined]
    for name, statement in insert_new(claim_log, **{column.name: bindparam(column.name) for column in _log}).items()
}
_old = (
    select(_log.throttle_key, _log.number)
    .where(_log.until <= bindparam("cutoff"))
    .limit(_PRUNED_AT_ONCE)
    .with_for_update(skip_locked=True)
)
_PRUNE = delete(claim_log).where(tuple_(_log.throttle_key, _log.number).in_(_old))


class Span(NamedTuple):
    """`size` of a key's claims, beginning `back` claims from the end of its log."""

    throttle_key: str
    back: int
    size: int


def add(connection: Connection, key: str, rate: Rate, at: float) -> float | None:
    """Logs a claim if the rate allows one. If not, returns the time after which it will."""
    while True:
        last = connection.execute(_LAST, {"key": key, "claims": rate.claims}).first()
        number, keeps, earlier_at = last or (0, 0.0, None)
        if earlier_at is not None and earlier_at + rate.period >= at:
            return float(earlier_at + rate.period)
        # The key's slowest rate is judged by all its claims, so each is kept for as long as the one before it.
        claim = {"throttle_key": key, "number": number + 1, "at": at, "until": at + max(keeps, rate.period)}
        if connection.execute(_ADD[connection.dialect.name], claim).all():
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
    while database.write(_PRUNE, cutoff=cutoff) == _PRUNED_AT_ONCE:
        pass
