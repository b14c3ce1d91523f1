"""Finds the results of the steps that come before a handle in one of Celery's own chains or chords."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from celery import states
from celery.result import AsyncResult, ResultSet

from vega_celery.runtime.celery_results.backends import has_backend


def earlier_steps(result: AsyncResult[Any]) -> Iterator[Any]:
    """The result's predecessors in a chain, and the members of a chord's header with their predecessors."""
    unseen: list[Any] = [result.parent]
    seen: set[int] = set()
    while unseen:
        step = unseen.pop()
        if step is not None and id(step) not in seen:
            seen.add(id(step))
            unseen.append(getattr(step, "parent", None))
            if isinstance(step, ResultSet):
                unseen += step.results or ()
            else:
                yield step


def first_failure(result: AsyncResult[Any]) -> dict[str, Any] | None:
    """The status and error of the first earlier step that failed or was cancelled, or None.

    A chain that ended early never starts its later steps, and Celery raises the cause for those steps.
    """
    for step in reversed(list(earlier_steps(result))):
        if hasattr(step, "downstream_outcome"):
            if meta := step.downstream_outcome():
                return meta  # type: ignore[no-any-return]
        elif isinstance(step, AsyncResult) and has_backend(step) and step.state in states.PROPAGATE_STATES:
            return {"status": step.state, "result": step.result}
    return None
