"""`vega flow`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import click
from rich.text import Text

from vega_celery.cli import cells, session
from vega_celery.cli.grid import Column, lay_out
from vega_celery.cli.screen import Screen
from vega_celery.inspection import lookup, phrases
from vega_celery.inspection.flow import Flow, Keys, load
from vega_celery.lifecycle.flow import HeldBy

_WAITING = Column("WAITING", align_right=True)
_OLDEST = Column("OLDEST", min_width=36, drop_rank=2)
_PAUSED = [Column("PAUSED QUEUE", min_width=20), _WAITING, Column("SINCE")]
_THROTTLES = [Column("THROTTLE KEY", min_width=20), _WAITING, Column("RATE"), Column("ROOM", drop_rank=1), _OLDEST]
_FAIR_KEYS = [Column("FAIR KEY", min_width=20), _WAITING, Column("QUEUE", min_width=10), _OLDEST]
_HELD_BY = {HeldBy.PAUSE: "by a pause", HeldBy.THROTTLE: "by a throttle", HeldBy.TURN: "for a turn"}


@click.command()
@session.count_option(
    "-n", "--limit", default=10, help="At most this many keys of each kind, or 0 for all. Default: 10."
)
@session.json_option
def flow(limit: int, as_json: bool) -> None:
    """List paused queues, and the throttles and fair keys that have tasks waiting."""
    screen = session.screen()
    with session.store() as vega:
        found = load(vega.runtime.database, limit or None)
        oldest_ids = [it.oldest_id for keys in (found.throttles, found.fair_keys) for it in keys.largest]
        short_ids = lookup.short_ids(vega.runtime, oldest_ids)
        now = lookup.now(vega.runtime)
    held_back = sum(found.held_back.values())
    if as_json:
        screen.json(found)
    elif not held_back and not found.paused:
        screen.note("No queue is paused, and no task is held back.")
    else:
        screen.lines(_tables(screen, found, short_ids, now))
        causes = ", ".join(f"{tasks:,} {_HELD_BY[by]}" for by, tasks in found.held_back.items() if tasks)
        screen.say(f"{phrases.counted(held_back, 'task is', 'tasks are')} held back{causes and ': '}{causes}.")


def _tables(screen: Screen, found: Flow, short_ids: dict[str, str], now: datetime) -> Iterator[Text]:
    def row(name: str, waiting: int, *others: str) -> list[Text]:
        return [cells.brief(screen, words) for words in (name, f"{waiting:,}", *others)]

    def keyed(key: Any, *others: str) -> list[Text]:
        return [*row(key.key, key.waiting, *others), screen.id(key.oldest_id, short_ids[key.oldest_id])]

    paused = [row(it.queue, it.waiting, phrases.relative(it.since, now)) for it in found.paused]
    throttles = [keyed(it, it.rate, phrases.room(it.room_at, now)) for it in found.throttles.largest]
    fair_keys = [keyed(it, it.queue or "") for it in found.fair_keys.largest]
    for columns, rows in (
        (_PAUSED, paused),
        (_THROTTLES, throttles + _rest(screen, found.throttles)),
        (_FAIR_KEYS, fair_keys + _rest(screen, found.fair_keys)),
    ):
        if rows:
            yield from (*lay_out(screen, columns, rows), Text())


def _rest(screen: Screen, keys: Keys[Any]) -> list[list[Text]]:
    """The row that counts the keys which were left out, if any were."""
    words = phrases.other_keys(keys)
    return [[Text(f"{screen.drawn('…')} {words}", "dim")]] if words else []
