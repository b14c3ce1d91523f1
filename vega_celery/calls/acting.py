"""An operator's cancel or resume of one task, and the dry run that says what it would do."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from vega_celery.lifecycle.errors import NotResumable, VegaError
from vega_celery.lifecycle.workflows import Ruling
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, previews, resuming
from vega_celery.settle.workflows.undoing import NotCompensated
from vega_celery.store import dry_run
from vega_celery.store.database import stripe_of
from vega_celery.store.unit_of_work import UnitOfWork


def preview_cancel(runtime: Runtime, task_id: str) -> previews.Cancel:
    preview = partial(previews.of_cancel, cancel=partial(cancelling.cancel, task_id=task_id))
    return dry_run.run(runtime.database, preview, [stripe_of(task_id)])


def resume(
    runtime: Runtime, task_id: str, rulings: Mapping[str, Ruling] | None = None, compensated_only: bool = False
) -> str:
    """Returns the id of the run. Raises `NotResumable`, also if the run would end at once."""
    change = partial(runtime.apply, _resume(task_id, rulings, compensated_only), [stripe_of(task_id)])
    # A try gives None while the tree has deferred jobs. `apply` then does those jobs, so a second try can succeed.
    run_id = resuming.required(task_id, change() or change())
    runtime.mode.after_call(run_id)
    return run_id


def preview_resume(runtime: Runtime, task_id: str, compensated_only: bool = False) -> previews.Resume | None:
    """Raises as `resume` would. None if that would write no run, since the task is held or has been resumed."""

    def writes_a_run(compensated_only: bool) -> bool:
        change = _resume(task_id, None, compensated_only)
        return dry_run.run(
            runtime.database,
            lambda work: work.row(resuming.required(task_id, change(work))).is_new,
            [stripe_of(task_id)],
        )

    try:
        return preview_next_run(runtime, task_id) if writes_a_run(True) else None
    except NotCompensated as refusal:
        if compensated_only:
            raise
        return replace(preview_next_run(runtime, task_id), warning=str(refusal)) if writes_a_run(False) else None


def preview_next_run(runtime: Runtime, task_id: str) -> previews.Resume:
    return dry_run.run(runtime.database, partial(previews.of_resume, task_id=task_id), [stripe_of(task_id)])


def _resume(
    task_id: str, rulings: Mapping[str, Ruling] | None, compensated_only: bool
) -> Callable[[UnitOfWork], str | None]:
    def change(work: UnitOfWork) -> str | None:
        try:
            return resuming.resume_if_useful(work, task_id, rulings, compensated_only)
        except NotResumable:
            raise
        except (ValueError, VegaError) as error:  # its new run is refused as a call would be, say for a cycle
            raise NotResumable(f"task {task_id} cannot be resumed: {error}") from error

    return change
