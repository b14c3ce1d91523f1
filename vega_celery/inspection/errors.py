"""What has gone wrong in the store: the failed tasks and the held workflows, in groups."""

from dataclasses import dataclass
from datetime import datetime

from vega_celery.handles.views import to_datetime
from vega_celery.inspection import lookup
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import failures


@dataclass(frozen=True)
class ErrorGroup:
    name: str
    type: str
    is_held: bool
    count: int
    first_seen: datetime
    last_seen: datetime
    example_id: str
    """The group's newest task."""
    message: str
    """The start of the example's message."""


def groups(runtime: Runtime) -> list[ErrorGroup]:
    """The group that was seen last comes first."""
    found = []
    for row in failures.groups(runtime.database):
        type_name, message = lookup.error_start(row.error or b"")
        group = ErrorGroup(
            name=row.name,
            type=type_name,
            is_held=bool(row.is_held),
            count=row.tasks,
            first_seen=to_datetime(row.first_at),
            last_seen=to_datetime(row.last_at),
            example_id=row.id,
            message=message,
        )
        found.append(group)
    return found
