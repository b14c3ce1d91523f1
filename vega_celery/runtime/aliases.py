"""The other names of a renamed task: their checks, and the registry that answers for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from celery import Celery

from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import celery_private, checks, spellings
from vega_celery.runtime.spellings import Text
from vega_celery.runtime.tracked import Tracked, is_tracked

_RESERVED = ("vega.", "celery.")


def checked(given: Any) -> tuple[str, ...]:
    """The decorator's `aliases`, in an order that every process agrees on."""
    if given is None or isinstance(given, str):
        given = [] if given is None else [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"aliases must be a list of task names, not {checks.brief(given)}")
    names = [checks.identifier("each of aliases", name) for name in given]
    for name in names:
        if name.startswith(_RESERVED):
            raise ValueError(f"{name!r} cannot be an alias: names that begin with 'vega.' or 'celery.' are reserved")
    return tuple(sorted(names) if isinstance(given, set | frozenset) else dict.fromkeys(names))


def of(task: Any) -> tuple[str, ...]:
    """The task's names other than its own."""
    declared = task.vega_options.aliases if is_tracked(task) else ()
    return declared and tuple(alias for alias in declared if alias != task.name)


def first_name(task: Tracked) -> str:
    """The name that the task had before any rename."""
    return (*task.vega_options.aliases, task.name)[0]


def spelled(task: Tracked) -> Text:
    """The task's name, to make an id or a digest from."""
    return spellings.of_name(task.name, of(task))


def spelled_name(app: Celery[Any], name: Any) -> Any:
    """Likewise for the name in a signature, which may be an alias, or be unknown here."""
    task = celery_private.registry(app).get(name) if isinstance(name, str) else None
    return spelled(task) if is_tracked(task) and task.vega_options.aliases else name


class Registry(dict[str, Any]):
    """Mixin for Celery's registry, which finds a task by an alias too.

    An alias is no key, so Celery sets each task up once, and registers a task of that name, which is then refused.
    """

    name_by_alias: dict[str, str]

    def __missing__(self, name: str) -> Any:
        task = self.get(name)
        return super().__missing__(name) if task is None else task  # type: ignore[misc]

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(self.name_by_alias.get(name, name), default)

    def claim_names(self, name: str, task: Any) -> None:
        """Raises if the task's name or one of its aliases is another task's."""
        if (owner := self._owner_of(name)) is not None:
            raise _still_a_task(name, owner)
        for alias in of(task):
            if alias in self:
                raise _still_a_task(alias, name)
            if (owner := self._owner_of(alias)) not in (None, name):
                raise SetupError(f"{alias!r} is an alias of both {owner} and {name}: keep it on one of them")
        self.name_by_alias.pop(name, None)
        self.name_by_alias.update(dict.fromkeys(of(task), name))

    def _owner_of(self, alias: str) -> str | None:
        """None also if that task has been unregistered or replaced since."""
        owner = self.name_by_alias.get(alias)
        return owner if owner is not None and alias in of(super().get(owner)) else None


def _still_a_task(alias: str, owner: str) -> SetupError:
    return SetupError(f"{alias!r} is an alias of {owner}, and also the name of a task: remove that task, or the alias")
