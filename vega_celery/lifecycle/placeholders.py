"""Rows that run nothing, and hold the place of work that is done elsewhere. Each kind is stored as a task's name."""

from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.states import Word


class Placeholder(Word):
    REPLACEMENT = "vega.replacement"
    """Stays parked until the canvas that replaced a task relays its outcome."""

    TOMBSTONE = "vega.cancelled"
    """A later step of a chain or chord, which was cancelled before Celery came to start it."""

    UNSTARTED = "vega.unstarted"
    """A link or a step of a chain that could not be started. Its label is the name of its task."""

    FOLLOWER = "vega.follower"
    """A call that another task answered. It ends as that task does, and passes the outcome on to its own canvas."""

    PROMISE = "vega.promise"
    """Stays parked until it is resolved or rejected. Its label is its name."""

    DECISION = "vega.decision"
    """A `resolve` or `reject` that was written in a caller's transaction. It is a child of its promise."""

    @staticmethod
    def named(task_name: str) -> "Placeholder | None":
        return _BY_NAME.get(task_name)


_BY_NAME = {placeholder.value: placeholder for placeholder in Placeholder}

HAS_TRACKED_STEPS = "named"
"""The column that is true on a replacement if each step of its canvas gets a row. On a join it means something else."""


def replacement_draft(has_tracked_steps: bool) -> Draft:
    draft = Draft(Placeholder.REPLACEMENT.value, is_open=True)
    setattr(draft, HAS_TRACKED_STEPS, has_tracked_steps)
    return draft
