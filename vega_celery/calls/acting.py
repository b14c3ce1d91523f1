"""An operator's cancel or resume of one task, and the dry run that says what it would do."""

from collections.abc import Callable, Mapping
from functools import partial

from vega_celery.lifecycle.errors import NotResumable, VegaError
from vega_celery.lifecycle.workflows import Ruling
from vega_celery.runtime.core import Runtime
from vega_celery.settle import cancelling, previews, resuming
from vega_celery.store import dry_run
from vega_celery.store.database import stripe_of
from vega_celery.store.unit_of_work import UnitOfWork


def preview_cancel(runtime: Runtime, task_id: str) -> previews.Cancel:
    preview = partial(previews.of_cancel, cancel=partial(cancelling.cancel, task_id=task_id))
    return dry_run.run(runtime.database, preview, [stripe_of(task_id)])


def resume(runtime: Runtime, task_id: str, rulings: Mapping[str, Ruling] | None = None) -> str:
    """Returns the id of the run. Raises `NotResumable`, also if the run would end at once."""
    change = partial(runtime.apply, _resume(task_id, rulings), [stripe_of(task_id)])
    # A try gives None while the tree has deferred jobs. `apply` then does those jobs, so a second try can succeed.
    run_id = resuming.required(task_id, change() or change())
    runtime.mode.after_call(run_id)
    return run_id


def preview_resume(runtime: Runtime, task_id: str) -> previews.Resume | None:
    """Raises as `resume` would. None if that would write no run, since the task is held or has been resumed."""
    change = _resume(task_id)

    def writes_a_run(work: UnitOfWork) -> bool:
        return work.row(resuming.required(task_id, change(work))).is_new

    stripes = [stripe_of(task_id)]
    if not dry_run.run(runtime.database, writes_a_run, stripes):
        return None
    return dry_run.run(runtime.database, partial(previews.of_resume, task_id=task_id), stripes)


def _resume(task_id: str, rulings: Mapping[str, Ruling] | None = None) -> Callable[[UnitOfWork], str | None]:
    def change(work: UnitOfWork) -> str | None:
        try:
            return resuming.resume_if_useful(work, task_id, rulings)
        except NotResumable:
            raise
        except (ValueError, VegaError) as error:  # its new run is refused as a call would be, say for a cycle
            raise NotResumable(f"task {task_id} cannot be resumed: {error}") from error

    return change
