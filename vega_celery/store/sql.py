"""SQL helpers, mostly for what SQLite and PostgreSQL spell differently."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import (
    ARRAY,
    CTE,
    Boolean,
    ColumnElement,
    Connection,
    Dialect,
    Double,
    Executable,
    Integer,
    Select,
    Table,
    Text,
    TypeDecorator,
    Update,
    bindparam,
    cast,
    exc,
    func,
    insert,
    literal_column,
    select,
    true,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.types import TypeEngine

POSTGRES_NOW = "date_part('epoch', clock_timestamp())"
POSTGRES_STARTED = "date_part('epoch', pg_postmaster_start_time())"
READ_COMMITTED = "SET LOCAL transaction_isolation = 'read committed'"
SQLITE_NOW = "((julianday('now') - 2440587.5) * 86400.0)"

DIALECTS: dict[str, Any] = {"postgresql": postgresql, "sqlite": sqlite}

BATCH = 200
"""How many messages or reports are taken at once."""
HIGHEST_SEQ = (1 << 63) - 1


def sqlstate(error: exc.DBAPIError) -> str | None:
    return getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)


class now(FunctionElement[float]):
    """The database's clock."""

    type = Double()
    inherit_cache = True


@compiles(now)
def _now(element: now, compiler: SQLCompiler, **kw: Any) -> str:
    return SQLITE_NOW if compiler.dialect.name == "sqlite" else POSTGRES_NOW


class _Strings(TypeDecorator[Sequence[str]]):
    """A list of strings as one parameter: an array on PostgreSQL, and JSON on SQLite."""

    impl = Text
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return dialect.type_descriptor(Text() if dialect.name == "sqlite" else ARRAY(Text))

    def process_bind_param(self, value: Sequence[str] | None, dialect: Dialect) -> Any:
        strings = list(value or ())
        return json.dumps(strings) if dialect.name == "sqlite" else strings


class _Among(FunctionElement[bool]):
    inherit_cache = True


@compiles(_Among)
def _among(element: _Among, compiler: SQLCompiler, **kw: Any) -> str:
    column, strings = (compiler.process(clause, **kw) for clause in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"({column} IN (SELECT value FROM json_each({strings})))"
    return f"({column} = ANY({strings}))"


def among(column: ColumnElement[Any], parameter: str = "ids") -> ColumnElement[bool]:
    """`column IN (...)` with any number of strings as one parameter."""
    return _Among(column, bindparam(parameter, type_=_Strings()))


def each_of(parameter: str, on_postgres: bool) -> ColumnElement[str]:
    """A column that has a row for each of the strings in the parameter."""
    strings = bindparam(parameter, type_=_Strings())
    if on_postgres:
        return func.unnest(cast(strings, ARRAY(Text))).column_valued(parameter)
    return func.json_each(strings).table_valued("value").c.value


class _AmongFirst(FunctionElement[bool]):
    inherit_cache = True


@compiles(_AmongFirst)
def _among_first(element: _AmongFirst, compiler: SQLCompiler, **kw: Any) -> str:
    column, first = (compiler.process(clause, **kw) for clause in element.clauses)
    return f"({column} IN {first})" if compiler.dialect.name == "sqlite" else f"({column} = ANY(ARRAY{first}))"


def among_first(column: ColumnElement[Any], first: Select[Any]) -> ColumnElement[bool]:
    """`column IN (first)`, for a correlated subquery with a limit. Each value is looked up by the column's index."""
    return _AmongFirst(column, first.scalar_subquery())


def one_of(column: ColumnElement[Any], words: Iterable[str]) -> ColumnElement[bool]:
    """`column IN (...)` for the package's own constants, written into the statement."""
    return column.in_([literal_column(f"'{word}'") for word in sorted(words)])


def flag(condition: ColumnElement[bool], name: str) -> ColumnElement[bool]:
    """The condition as a named boolean column."""
    return cast(condition, Boolean).label(name)


def descending(found: CTE, children: Select[Any], on_postgres: bool, *is_entered: ColumnElement[bool]) -> CTE:
    """The rows of the recursive `found`, and level by level the `children` of each that `is_entered`."""
    if on_postgres:
        # `LATERAL` with `OFFSET 0` forces one index look-up for each row that was found. Without it, where one join
        # has most of the table's rows, the planner would read them all for each row that was found.
        looked_up = children.correlate(found).offset(literal_column("0")).lateral("children")
        children = select(looked_up).select_from(found.join(looked_up, true()))
    return found.union_all(children.where(*is_entered))


def insert_many(
    connection: Connection, table: Table, common: Mapping[str, Any], varying: Mapping[str, Sequence[Any]]
) -> None:
    """Inserts one row for each position of the `varying` columns, in order, with one statement."""
    if connection.dialect.name == "sqlite":
        rows = zip(*varying.values(), strict=True)
        connection.execute(insert(table), [{**common, **dict(zip(varying, row, strict=True))} for row in rows])
    else:
        arrays = {name: _array(table.c[name], column) for name, column in varying.items()}
        connection.execute(_unnesting(table, tuple(common), tuple(varying)), {**common, **arrays})


def _array(column: ColumnElement[Any], values: Sequence[Any]) -> list[Any]:
    """psycopg refuses a list that has both ints and floats."""
    return (
        [value if value is None else float(value) for value in values]
        if isinstance(column.type, Double)
        else list(values)
    )


@lru_cache(maxsize=256)
def _unnesting(table: Table, common: tuple[str, ...], varying: tuple[str, ...]) -> postgresql.Insert:
    """PostgreSQL's insert for `insert_many`, which takes an array for each `varying` column."""

    def uncollated(name: str) -> TypeEngine[Any]:
        return Text() if isinstance(table.c[name].type, Text) else table.c[name].type

    values = select(
        *(cast(bindparam(name), uncollated(name)) for name in common),
        *(func.unnest(cast(bindparam(name), ARRAY(uncollated(name)))) for name in varying),
    )
    return postgresql.insert(table).from_select([*common, *varying], values).inline()


def upsert_many(connection: Connection, table: Table, rows: Sequence[Mapping[str, Any]]) -> None:
    """Inserts whole rows with one statement. Each takes the place of any row that has its primary key."""
    if rows and connection.dialect.name == "sqlite":
        connection.execute(insert(table).prefix_with("OR REPLACE"), rows)
    elif rows:
        arrays = {column.name: _array(column, [row[column.name] for row in rows]) for column in table.c}
        connection.execute(_upserting(table), arrays)


@lru_cache(maxsize=16)
def _upserting(table: Table) -> Executable:
    inserting = _unnesting(table, (), tuple(table.c.keys()))
    others = {column.name: inserting.excluded[column.name] for column in table.c if not column.primary_key}
    return inserting.on_conflict_do_update(index_elements=table.primary_key, set_=others)


def insert_new(table: Table, **values: Any) -> dict[str, Executable]:
    """By the dialect's name, an insert that does nothing if a row has the primary key."""
    return {name: dialect.insert(table).values(values).on_conflict_do_nothing() for name, dialect in DIALECTS.items()}


def update_unlocked(table: Table, *conditions: ColumnElement[bool], first: Any = None) -> Update:
    """An update of the matching rows that nobody has locked.

    With `first`, the rows are taken in that order, up to the parameter `most`, which defaults to `BATCH`.
    """
    unlocked = select(table.c.id).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    if first is not None:
        unlocked = unlocked.order_by(first).limit(bindparam("most", BATCH, type_=Integer))
    # Materialised, since a subquery that is run again would pass its limit.
    chosen = unlocked.cte("chosen").prefix_with("MATERIALIZED")
    return update(table).where(table.c.id.in_(select(chosen.c.id)))
