"""What `vega why` explains, and the clauses in which it does."""

from collections.abc import Iterable
from dataclasses import dataclass

from vega_celery.inspection import phrases
from vega_celery.lifecycle.drafts import Plan
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.store.reads.task_reads import Found

_LONGEST_TEXT = 200


@dataclass(frozen=True)
class Clause:
    """Part of a sentence: `words`, then a mention of the task whose id is `about`, then `after`."""

    words: str
    about: str | None = None
    after: str = ""
    leads_on: bool = True
    """The sentence goes on to explain the task `about`."""
    for_key: bool = False
    """The task `about` is mentioned because it holds a key."""


@dataclass(frozen=True)
class Subject:
    """A task to explain: its snapshot, and the columns of its row that a snapshot leaves out."""

    task: Snapshot
    row: Found

    @property
    def title(self) -> str:
        name = "promise" if self.task.is_promise else cut(self.task.name)
        return f'{name} "{cut(self.task.label)}"' if self.task.label else name

    @property
    def plan(self) -> Plan:
        return Plan.load(self.row.plan or "{}")

    @property
    def has_failed(self) -> bool:
        """Whether other tasks count this task as failed. An accepted cancel counts, whatever the body did next."""
        return self.task.state is State.ERROR or self.row.reason is not None

    @property
    def compensation_note(self) -> str:
        if self.has_failed and self.row.compensates and self.row.blockers and not self.task.is_workflow:
            return f"; its compensation waits for {phrases.counted(self.row.blockers, 'task')} to stop"
        return ""


def cut(text: str, most: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def in_parentheses(notes: Iterable[str | None]) -> str:
    """The notes that are not empty, in parentheses after a space."""
    given = [cut(note) for note in notes if note]
    return f" ({', '.join(given)})" if given else ""
