"""Every task's events, with none skipped.

PostgreSQL hands out numbers before it commits, so a reader can see number 8 while 7 is still to come. A cursor
therefore remembers each gap that it has passed, with a transaction id later than any that could fill it. The gap
is dropped once all earlier transactions have ended. SQLite has one writer, and so no such gaps.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Row, bindparam, func, or_, select, text

from vega_celery.lifecycle.events import KNOWN
from vega_celery.store.database import Database
from vega_celery.store.schema import events

_PAGE = 1000
_GAPS_PER_STATEMENT = 200
_AFTER = select(events).where(events.c.seq > bindparam("last")).order_by(events.c.seq).limit(_PAGE)
_OLDEST_RUNNING = select(func.txid_snapshot_xmin(func.txid_current_snapshot()))
# A hot standby gives out no transaction ids. There `age` counts up to the id after the last that it has replayed.
_NEWEST_TRANSACTION = text(
    "SELECT CASE WHEN pg_is_in_recovery() THEN ended + age(mod(ended, 4294967296)::text::xid) - 1 "
    "ELSE txid_current() END FROM txid_snapshot_xmax(txid_current_snapshot()) ended"
)
_CURSOR = re.compile(r"\d{1,18}(,\d{1,18}-\d{1,18}@\d{1,18})*")


class Gap(NamedTuple):
    """Event numbers that were missing, both ends included. No transaction later than `horizon` can fill them."""

    low: int
    high: int
    horizon: int


@dataclass(frozen=True)
class Cursor:
    last: int = 0
    gaps: tuple[Gap, ...] = ()

    def __str__(self) -> str:
        return ",".join([str(self.last), *(f"{low}-{high}@{horizon}" for low, high, horizon in self.gaps)])

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not isinstance(text, str) or not _CURSOR.fullmatch(text):
            raise ValueError(f"{text!r} is not an event's cursor")
        last, *gaps = text.split(",")
        return cls(int(last), tuple(Gap(*map(int, re.split("[-@]", gap))) for gap in gaps))

    def after(self, seq: int, horizon: int | None) -> "Cursor":
        """The cursor once the event `seq` has been read. With a `horizon`, the numbers that it skips become a gap."""
        if seq > self.last:
            skipped = (Gap(self.last + 1, seq - 1, horizon),) if horizon and seq > self.last + 1 else ()
            return Cursor(seq, self.gaps + skipped)
        # A late event: keep what each gap has below it and above it.
        parts: list[Gap] = []
        for gap in self.gaps:
            parts.append(gap._replace(high=min(gap.high, seq - 1)))
            parts.append(gap._replace(low=max(gap.low, seq + 1)))
        return Cursor(self.last, tuple(gap for gap in parts if gap.low <= gap.high))


class Reader:
    def __init__(self, database: Database, cursor: Cursor) -> None:
        self._database = database
        self.cursor = cursor

    def read(self) -> Iterator[Row[Any]]:
        """The events that can be seen now. `cursor` is past each one as it is yielded."""
        return (event for event in self._read() if event.what in KNOWN)

    def _read(self) -> Iterator[Row[Any]]:
        while True:
            yield from self._fill_gaps()
            page = self._database.all(_AFTER, last=self.cursor.last)
            has_gaps = self._database.is_postgres and page and page[-1].seq != self.cursor.last + len(page)
            horizon = newest_transaction(self._database) if has_gaps else None
            if has_gaps or self.cursor.gaps:
                # An event that committed since the gaps were read must still come before its task's next event.
                page = self._late_events() + page
            for event in page:
                self.cursor = self.cursor.after(event.seq, horizon)
                yield event
            if len(page) < _PAGE:
                return

    def _fill_gaps(self) -> Iterator[Row[Any]]:
        """Yields the events that have appeared in the gaps, and then drops the gaps that nothing can fill any more."""
        if not self.cursor.gaps:
            return
        oldest_running = self._database.all(_OLDEST_RUNNING)[0][0]
        while late := self._late_events():
            for event in late:
                self.cursor = self.cursor.after(event.seq, None)
                yield event
        self.cursor = Cursor(self.cursor.last, tuple(gap for gap in self.cursor.gaps if gap.horizon >= oldest_running))

    def _late_events(self) -> list[Row[Any]]:
        late: list[Row[Any]] = []
        for start in range(0, len(self.cursor.gaps), _GAPS_PER_STATEMENT):
            gaps = self.cursor.gaps[start : start + _GAPS_PER_STATEMENT]
            within = or_(*(events.c.seq.between(gap.low, gap.high) for gap in gaps))
            late += self._database.all(select(events).where(within).order_by(events.c.seq))
        return late


def newest_transaction(database: Database) -> int:
    """A PostgreSQL transaction id at least as high as that of any transaction which has drawn an event number."""
    return int(database.all(_NEWEST_TRANSACTION)[0][0])


def recent(database: Database, most: int) -> Cursor:
    """A cursor that stands `most` events before the end."""
    newest = select(events.c.seq).order_by(events.c.seq.desc()).offset(most).limit(1)
    return Cursor(next((found.seq for found in database.all(newest)), 0))
