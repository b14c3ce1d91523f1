"""A task's log as the command and the pages show it: its last lines, its new lines, and why it has none."""

from collections import Counter
from typing import NamedTuple

from vega_celery.handles.logs import seq_of, view
from vega_celery.lifecycle import logs
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.snapshots import LogLine, Snapshot
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import log_reads

_LATE_SECONDS = 2
"""How long after a task's end lines are still expected. They are late after a slow write, or a kill."""
_GROWTH = 8


class Tail(NamedTuple):
    lines: list[LogLine]
    has_earlier: bool


def tail(runtime: Runtime, task_id: str, most: int) -> Tail:
    """The last lines. One part may have them all or a single one, so few parts are read at first."""
    database = runtime.database
    seq = seq_of(database, task_id)
    wanted = 2
    while True:
        parts = log_reads.last_parts(database, seq, wanted)
        lines = [(part.attempt, line) for part in parts for line in logs.load(part.lines)]
        if len(lines) > most or len(parts) < wanted:
            earlier = max(len(lines) - most, 0)
            return Tail([view(attempt, line) for attempt, line in lines[earlier:]], earlier > 0)
        wanted = min(wanted * _GROWTH, most + 1)


class Follower:
    """Reads one run's lines as they come, also after a rerun has taken its id."""

    def __init__(self, runtime: Runtime, task_id: str) -> None:
        self._database = runtime.database
        self._task_id = task_id
        self._seq = seq_of(self._database, task_id)
        self._seen: set[tuple[int, int]] = set()  # a part is written whole, and afterwards only loses lines
        self._told: Counter[int] = Counter()  # by attempt: the lines that were given, or said to be left out

    def may_grow(self) -> bool:
        """Ask before a read: if not, that read has the last lines."""
        ended = log_reads.ended(self._database, self._seq)
        if ended is None:
            raise UnknownTask(self._task_id)
        return ended.seconds_ago is None or 0 <= ended.seconds_ago < _LATE_SECONDS

    def read(self) -> list[LogLine]:
        """The lines that no earlier read has given. Their `left_out` counts only lines that none has given."""
        keys = log_reads.keys(self._database, self._seq)
        attempts = [key.attempt for key in keys if (key.epoch, key.part) not in self._seen]
        parts = log_reads.parts(self._database, self._seq, min(attempts)) if attempts else []
        logged: Counter[int] = Counter()
        new: list[tuple[int, logs.Line]] = []
        for part in parts:
            lines = logs.load(part.lines)
            logged[part.attempt] += logs.count(lines)
            if (part.epoch, part.part) not in self._seen:
                self._seen.add((part.epoch, part.part))
                self._told[part.attempt] += len(lines)
                new += [(part.attempt, line) for line in lines]
        found = []
        for attempt, line in new:
            missed = min(line.left_out, max(logged[attempt] - self._told[attempt], 0))
            self._told[attempt] += missed
            found.append(view(attempt, line._replace(left_out=missed)))
        return found


def why_none(runtime: Runtime, task: Snapshot) -> str:
    if not task.attempt:
        return "No lines: this task has run no body." if task.state.is_final else "No lines: no body has begun yet."
    if runtime.settings.log_level is None:
        return 'No lines were kept. Workers keep what a body logs only with a setting such as vega_log_level = "INFO".'
    return "No lines were kept. Only what the body logs through `logging`, at vega_log_level or above, is kept."
