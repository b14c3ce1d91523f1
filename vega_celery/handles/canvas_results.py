"""The results around a handle in one of Celery's own chains and chords."""

from collections.abc import Iterator
from typing import Any

from celery import states
from celery.result import AsyncResult, ResultSet

from vega_celery.runtime.celery_results.backends import has_backend


def earlier_steps(result: Any) -> Iterator[Any]:
    """Its predecessors in a chain, and the members of a chord's header with theirs."""
    unseen, seen = [result.parent], set()
    while unseen:
        step = unseen.pop()
        if step is not None and id(step) not in seen:
            seen.add(id(step))
            unseen.append(step.parent if hasattr(step, "parent") else None)
            if isinstance(step, ResultSet):
                unseen += step.results or ()
            else:
                yield step


def first_failure(result: Any) -> dict[str, Any] | None:
    """A chain that ended early never starts its later steps, and Celery raises the cause for them."""
    for step in reversed(list(earlier_steps(result))):
        if hasattr(step, "downstream_outcome"):
            if meta := step.downstream_outcome():
                return meta  # type: ignore[no-any-return]
        elif isinstance(step, AsyncResult) and has_backend(step) and step.state in states.PROPAGATE_STATES:
            return {"status": step.state, "result": step.result}
    return None
