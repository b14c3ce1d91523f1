"""A tracked task is a Celery task that has `vega_options`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

from celery import Task

Key = str | Callable[..., str | None] | None
Arguments = tuple[Any, Any]
AsModels = Callable[[Any, Any, Any], Arguments]
"""Takes a task, args and kwargs. Returns the arguments as the pydantic models that the body would get."""


@dataclass(frozen=True)
class TaskOptions:
    """What the decorator adds to Celery's options."""

    key: Key = None
    on_conflict: str | None = None
    key_limit: int | None = None
    throttle: str | None = None
    throttle_key: Key = None
    fair_key: Key = None
    max_recoveries: int | None = None
    cascade_errors: bool = True
    aliases: tuple[str, ...] = ()  # oldest first. They may include the task's own name.
    by_name: bool = False  # tracked through `vega_track`, so the task must behave as it does in plain Celery
    as_models: AsModels | None = None
    is_workflow: bool = False


if TYPE_CHECKING:

    class Tracked(Task[Any, Any]):
        vega_options: TaskOptions

else:
    Tracked = Task


def is_tracked(task: object) -> TypeGuard[Tracked]:
    return hasattr(task, "vega_options")
