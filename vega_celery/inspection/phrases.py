"""Short phrases about a task. Users' text in them is not escaped, so the code that draws a phrase must escape it."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from vega_celery.inspection.flow import Keys
from vega_celery.inspection.folding import FoldedNode
from vega_celery.inspection.lookup import Large, shortened
from vega_celery.inspection.plain import message_of, plain
from vega_celery.inspection.records import CallName, Entry
from vega_celery.inspection.spans import Span
from vega_celery.lifecycle.drafts import Kind
from vega_celery.lifecycle.events import NEXT_ATTEMPT_REASONS, Detail, Event
from vega_celery.lifecycle.flow import HeldBy
from vega_celery.lifecycle.snapshots import Awaited, Counts, Progress, Snapshot, Unreadable
from vega_celery.lifecycle.states import ACTIVE, WAITING, State
from vega_celery.lifecycle.workflows import CallKind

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
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def span(seconds: float) -> str:
    """A duration such as `827ms`, `1.9s`, `2m05s`, `3h20m` or `7d00h`."""
    seconds = max(seconds, 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s"


def relative(at: datetime, now: datetime) -> str:
    apart = span(abs((now - at).total_seconds()))
    return f"in {apart}" if at > now else f"{apart} ago"


def took(task: Snapshot, now: datetime) -> float | None:
    """Seconds from the start to the end, or to now. A join starts when created; one that did not run gives None."""
    began = task.started_at if task.kind == Kind.TASK else task.created_at
    return None if began is None or task.is_reused else ((task.finished_at or now) - began).total_seconds()


def value(data: Any, indent: int | None = None) -> str:
    """A result or other stored value as JSON, or a remark if the value was not read."""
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
    failed = f", {counts.failed:,} failed" if counts.failed else ""
    return f"{counts.succeeded:,}/{counts.total:,} ok{failed}"


def progress(report: Progress) -> str:
    amounts = [_amount(number) for number in (report.done, report.total) if number is not None]
    extra = [f"{name}={value(data)}" for name, data in report.extra.items()]
    return " ".join(filter(None, ["/".join(amounts), str(report.message or ""), *extra]))


def share_done(task: Snapshot) -> float | None:
    """From 0 to 1, by the task's progress or by its ended branches. None if neither gives a number."""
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


def detail(task: Snapshot, now: datetime, undoes: CallName | None = None) -> str:
    """What the state alone does not say: the outcome, the progress, or what is awaited."""
    parts = [] if undoes is None else [f"undoes {call(undoes)}"]
    if task.is_reused:
        parts.append("reused")
    if task.ignored_cancel is not None:
        parts.append(f"ignored its cancel ({task.ignored_cancel})")
    if task.waits_for is not None:
        parts.append(waiting(task.waits_for, now))
    if task.is_promise and not task.state.is_final:
        parts.append("undecided")
    if task.error is not None:
        parts.append(error(task.error))
    elif task.counts and task.counts.succeeded < task.counts.total and task.reason is None and task.data is None:
        parts.append(branches(task.counts))
    if task.reason is not None:
        parts.append(str(task.reason))
    if task.state is State.SUCCESS and task.data is not None:
        parts.append(value(task.data))
    if task.progress is not None and task.state not in (State.SUCCESS, State.ERROR):
        prefix = "" if task.reason is None else "at "
        parts.append(prefix + progress(task.progress))
    if task.state is State.PARKED_COORDINATOR:
        parts.append(held_back(task) or f"waits for key {task.key}")
    if not task.state.is_final and task.waits_for is None and task.due_at is not None and task.due_at > now:
        parts.append(f"due in {span((task.due_at - now).total_seconds())}")
    if task.attempt and task.state in (State.QUEUED, State.PARKED_COORDINATOR) and not task.is_workflow:
        parts.insert(0, f"for attempt {task.attempt + 1}")
    elif task.attempt > 1:
        parts.insert(0, f"attempt {task.attempt}")
    return ", ".join(parts)


def told(stretch: Span) -> str:
    """What a notable span has to tell. That of a wait for a key ends where its holder is to be named, if it has one."""
    if stretch.key is not None:
        return f'waited {span(stretch.seconds)} for the key "{stretch.key}"' + (
            ", held by " if stretch.holder_id else ""
        )
    if stretch.is_lost:
        silence = f", which was silent for {span(stretch.seconds)}" if stretch.seconds else ""
        return f"lost attempt {stretch.attempt} on {stretch.worker or 'its worker'}{silence}"
    return f"retried after attempt {stretch.attempt} raised {stretch.error}"


def event_notes(event: Event) -> list[str]:
    """What an event says beside its state, its cause and a key's holder."""
    notes = [event.reason] if event.reason and event.type != "task:parked" else []  # that only repeats the state
    if event.reason in NEXT_ATTEMPT_REASONS:
        notes.append(f"for attempt {event.attempt + 1}")
    elif event.attempt > 1 and event.state not in WAITING:
        notes.append(f"attempt {event.attempt}")
    detail = event.detail or Detail()
    if detail.error is not None:
        notes.append(f"after {detail.error}" + (f" at {detail.place}" if detail.place else ""))
    if detail.lost_on is not None:
        notes.append(f"attempt {event.attempt} was lost on {detail.lost_on}")
    if detail.key is not None:
        notes.append(f'for the key "{detail.key}"')
    return notes


def held_back(task: Snapshot) -> str | None:
    """What holds the task back, if anything does."""
    if task.held_by is HeldBy.PAUSE:
        return f"paused in queue {task.queue}"
    if task.held_by is HeldBy.THROTTLE:
        return f"throttled to {task.throttle} for {task.throttle_key}"
    if task.held_by is HeldBy.TURN:
        return f"waits for the turn of {task.fair_key}" if task.fair_key else "about to be released"
    return None


def room(at: datetime | None, now: datetime) -> str:
    """When a throttle next has room."""
    if at is None:
        return "after its queued tasks"
    return relative(at, now) if at > now else "now"


def other_keys(keys: Keys[Any]) -> str | None:
    """Counts the keys that are not among the largest, if there are any."""
    more = keys.count - len(keys.largest)
    waiting = keys.waiting - sum(key.waiting for key in keys.largest)
    return f"{counted(more, 'more key')}, with {waiting:,} waiting" if more else None


def waiting(awaited: Awaited, now: datetime) -> str:
    left = _time_left(awaited.task_id, awaited.until, now)
    return (
        f"sleeps, {left}" if awaited.task_id is None else ", ".join(filter(None, [f"waits for {awaited.name}", left]))
    )


def call(named: CallName) -> str:
    """A workflow's call, such as `the step charge (#3)` or `shop.reserve (5821f67a)`."""
    if named.task_id is not None:
        return f"{named.name} ({shortened(named.task_id)})"
    return f"the step {named.name}" + ("" if named.number is None else f" (#{named.number})")


def folded_steps(node: FoldedNode) -> str:
    more = "more " if node.steps else ""
    return counted(sum(node.folded_steps.values()), f"{more}step or wait", f"{more}steps and waits")


def entry_title(entry: Entry) -> tuple[str, str]:
    """What kind of call it is, and its name."""
    if entry.kind == CallKind.SLEEP:
        return "sleep", ""
    kinds: dict[str, str] = {CallKind.STEP: "step", CallKind.WAIT: "wait for"}
    return kinds.get(entry.kind, "start of"), entry.name


def entry_took(entry: Entry, now: datetime) -> float | None:
    """None for a call that was reused, or a step that was cut short."""
    if entry.is_reused or _is_cut_short(entry):
        return None
    return ((entry.finished_at or now) - entry.started_at).total_seconds()


def entry_detail(entry: Entry, now: datetime) -> str:
    parts = ["reused"] if entry.is_reused else []
    if entry.timed_out:
        parts.append("timed out")
    elif entry.error is not None:
        parts.append(error(entry.error))
    elif entry.value is not None:
        parts.append(value(entry.value))
    elif _is_cut_short(entry):
        parts.append("cut short")
    elif not entry.state.is_final and entry.until is not None:
        parts.append(_time_left(entry.target_id, entry.until, now))
    return ", ".join(parts)


def _is_cut_short(entry: Entry) -> bool:
    return entry.kind == CallKind.STEP and entry.finished_at is None and entry.state not in ACTIVE


def _time_left(target_id: str | None, until: datetime | None, now: datetime) -> str:
    """Of a wait for the target or, with no target, of a sleep."""
    if until is None:
        return ""
    return f"{'wakes' if target_id is None else 'times out'} in {span((until - now).total_seconds())}"


def _amount(number: Any) -> str:
    return f"{round(number, 2):,}" if isinstance(number, int | float) else str(number)
