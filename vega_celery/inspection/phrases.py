"""Short wordings of a task. They hold users' text as it is: whoever draws them must escape it."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from vega_celery.inspection.lookup import Large
from vega_celery.inspection.plain import message_of, plain
from vega_celery.lifecycle.drafts import Kind
from vega_celery.lifecycle.snapshots import Counts, Progress, Snapshot, Unreadable
from vega_celery.lifecycle.states import State

MARKS = {
    State.IDLE: "◌",
    State.PARKED_DEPS: "◐",
    State.PARKED_COORDINATOR: "◐",
    State.QUEUED: "○",
    State.RUNNING: "●",
    State.CANCELLING: "●",
    State.SUCCESS: "✓",
    State.ERROR: "✗",
    State.CANCELLED: "⊘",
}


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def span(seconds: float) -> str:
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def took(task: Snapshot, now: datetime) -> float | None:
    """Seconds from its start to its end or to now. A join counts from its creation, a task not before it runs."""
    began = task.started_at if task.kind == Kind.TASK else task.created_at
    return None if began is None else ((task.finished_at or now) - began).total_seconds()


def value(data: Any, indent: int | None = None) -> str:
    if isinstance(data, Large):
        return f"({data.size:,} bytes)"
    if isinstance(data, Unreadable):
        return f"(unreadable here: {data.why})"
    return json.dumps(plain(data), ensure_ascii=False, indent=indent)


def error(raised: BaseException) -> str:
    return ": ".join(filter(None, [type(raised).__name__, message_of(raised)]))


def tally(counts: Mapping[State, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def branches(counts: Counts) -> str:
    return f"{counts.succeeded:,}/{counts.total:,} ok" + f", {counts.failed:,} failed" * bool(counts.failed)


def progress(report: Progress) -> str:
    amounts = [_amount(it) for it in (report.done, report.total) if it is not None]
    extra = [f"{name}={value(it)}" for name, it in report.extra.items()]
    return " ".join(filter(None, ["/".join(amounts), str(report.message or ""), *extra]))


def share_done(task: Snapshot) -> float | None:
    """From 0 to 1, where the task or its branches tell."""
    if task.progress is not None:
        done, total = task.progress.done, task.progress.total
    elif task.counts is not None and task.counts.pending:
        done, total = task.counts.total - task.counts.pending, task.counts.total
    else:
        return None
    try:
        share = done / total  # type: ignore[operator]
    except (TypeError, ArithmeticError):
        return None
    return min(max(share, 0), 1) if math.isfinite(share) else None


def detail(task: Snapshot, now: datetime) -> str:
    """What the state alone does not say: the outcome, the progress, or what is awaited."""
    parts = []
    if task.error is not None:
        parts.append(error(task.error))
    elif task.counts and task.counts.succeeded < task.counts.total and task.reason is None and task.data is None:
        parts.append(branches(task.counts))
    if task.reason is not None:
        parts.append(str(task.reason))
    if task.state is State.SUCCESS and task.data is not None:
        parts.append(value(task.data))
    if task.progress is not None and task.state not in (State.SUCCESS, State.ERROR):
        parts.append("at " * (task.reason is not None) + progress(task.progress))
    if task.state is State.PARKED_COORDINATOR:
        parts.append(f"waits for key {task.key}")
    if not task.state.is_final and task.due_at is not None and task.due_at > now:
        parts.append(f"due in {span((task.due_at - now).total_seconds())}")
    if task.attempt > 1:
        parts.insert(0, f"attempt {task.attempt}")
    return ", ".join(parts)


def _amount(number: Any) -> str:
    return f"{round(number, 2):,}" if isinstance(number, int | float) else str(number)
