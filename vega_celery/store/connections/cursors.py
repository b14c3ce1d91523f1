"""A psycopg cursor that describes its columns only on request.

SQLAlchemy asks each result for its description, and for a statement that it knows, only tests that there is one.
psycopg builds an object for each column every time, which for a task's row costs more than the read itself.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any


class _Description(Sequence[Any]):
    def __init__(self, describe: Callable[[], list[Any]]) -> None:
        self._describe = describe

    @cached_property
    def _columns(self) -> list[Any]:
        return self._describe()

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: Any) -> Any:
        return self._columns[index]


@cache
def describing_lazily(cursor: Any) -> Any:
    class Lazy(cursor):  # type: ignore[misc]
        @property
        def description(self) -> Any:
            describe = partial(cursor.description.fget, self)
            return _Description(describe) if self.pgresult is not None and self.pgresult.nfields else describe()

    return Lazy
