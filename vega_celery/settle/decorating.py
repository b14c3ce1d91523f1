"""Gives a task its decorator's options, if its row was written by a worker that did not know the task."""

from vega_celery.lifecycle import search, values
from vega_celery.lifecycle.drafts import Draft
from vega_celery.lifecycle.states import State
from vega_celery.settle import admission
from vega_celery.store.unit_of_work import UnitOfWork

_FROM_THE_DECORATOR = (
    *("max_recoveries", "cascades", "is_workflow"),
    *("key", "key_policy", "key_limit"),
    *("throttle_key", "throttle_claims", "throttle_period"),
)


def complete(work: UnitOfWork, task_id: str, epoch: int, draft: Draft) -> bool:
    """Returns whether the message of this epoch may go on to its claim. If not, the row has been admitted again."""
    row = work.find(task_id)
    if row is None or row.state is not State.QUEUED or row.epoch != epoch:
        return True
    options = work.blob(row, "options")
    if not values.lacks_decorator(options):
        return True
    row.options = values.with_decorator_flag(options, is_lacking=False)
    row.set({name: getattr(draft, name) for name in _FROM_THE_DECORATOR})
    row.fair_key = draft.fair_key or row.fair_key
    row.search = search.text_of(row.name, row.id, row.key, work.blob(row, "label"))
    if draft.key is None and not draft.is_flow_controlled:
        return True
    admission.dependencies_met(work, row)
    return False
