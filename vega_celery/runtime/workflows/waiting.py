"""A workflow's waits and sleeps, and the two other calls whose answers depend on when it runs."""

from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Any

from vega_celery.lifecycle.errors import WaitCycle
from vega_celery.lifecycle.workflows import MOST_PARKS, Call, CallKind
from vega_celery.runtime import checks
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.workflows import mismatches
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle.workflows import parking
from vega_celery.store.reads import overview
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def wait(workflow: Workflow, task_id: str, name: str, timeout: float | timedelta | None) -> Call:
    """The answered call. Parks the workflow if the task has not ended."""
    workflow.require_going()
    seconds = None if timeout is None else checks.seconds("timeout", timeout)
    if task_id in workflow.open_blocks and seconds is None:
        raise WaitCycle(f"{name} cannot end while its `with` block is open: wait for it after the block")
    asked = Asked(CallKind.WAIT.value, name, workflow.digests.of("wait", workflow.digests.of_task(task_id)))
    return _wait(workflow, asked, task_id, lambda now: None if seconds is None else now + seconds)


def sleep(workflow: Workflow, time: float | timedelta | datetime) -> Any:
    """Returns None or, in an `async def` workflow, a coroutine."""
    workflow.require_going()
    if not isinstance(time, datetime):
        checks.seconds("the time of ctx.sleep", time)
    elif time.utcoffset() is None:
        raise ValueError(f"ctx.sleep needs an aware datetime, and {time} has no time zone: count from ctx.now()")

    def until(now: float) -> float:
        return time.timestamp() - _skipped(workflow) if isinstance(time, datetime) else now + checks.seconds("", time)

    def make() -> None:
        workflow.answer(_wait(workflow, Asked(CallKind.SLEEP.value, "ctx.sleep", "sleep"), None, until))

    async def make_async() -> None:
        make()

    if workflow.awaiting.is_async and workflow.inside is None:
        return workflow.awaiting.later("ctx.sleep", make_async)
    make()
    return None


def now(workflow: Workflow) -> datetime:
    def read() -> float:
        return overview.clock(workflow.runtime.database) + _skipped(workflow)

    if workflow.inside is not None:
        return datetime.fromtimestamp(read(), timezone.utc)
    with workflow.calling(Asked(CallKind.NOW.value, "ctx.now", "now")) as opened:
        if opened.is_due:
            workflow.write(opened, opened.call.answered(repr(through_outage(read)).encode()))
    if opened.call.has_error:
        raise workflow.error_of(opened.call)
    return datetime.fromtimestamp(float(opened.call.value or b""), timezone.utc)


def patched(workflow: Workflow, name: str) -> bool:
    workflow.require_going()
    is_patched = workflow.record.is_patched(checks.identifier("name", name))
    if is_patched is None and workflow.inside is None:
        with workflow.calling(Asked(CallKind.PATCH.value, name, workflow.digests.of("patch", name))) as opened:
            if opened.is_due:
                workflow.write(opened, opened.call.answered())
    return is_patched is not False


def _wait(workflow: Workflow, asked: Asked, target: str | None, until: Callable[[float], float | None]) -> Call:
    def ask(work: UnitOfWork, row: Row, call: Call) -> Call:
        # Only the first arrival sets the time.
        call = parking.look(work, call if call.at is not None else call._replace(until=until(work.now)))
        if not call.is_answered and (row.parks or 0) >= MOST_PARKS:
            workflow.stop(Held(mismatches.too_long(f"parked {MOST_PARKS:,} times")))
        return call

    workflow.awaiting.require_no_timeout(mismatches.describe(asked))
    with workflow.calling(asked, target) as opened:
        if was_due := opened.is_due:
            workflow.change(opened, ask)
    if was_due:
        workflow.raise_if_aborted(asked.kind)
    if opened.is_due:
        workflow.stop(Parked(opened.call))
    return opened.call


def _skipped(workflow: Workflow) -> float:
    """The time that a test has let pass, and that eager mode has left out of this run's sleeps. 0 in production."""
    database = workflow.runtime.database
    if not database.is_temporary:
        return 0.0
    sleeps = [call for call in workflow.record.passed if call.kind == CallKind.SLEEP]
    early = (call.until - call.at - call.took for call in sleeps if call.until and call.at and call.took is not None)
    return database.skipped + sum(max(seconds, 0.0) for seconds in early)
