"""Checks a task's throttle and fair key, and makes their columns."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from uuid import UUID

from vega_celery.calls import keys
from vega_celery.lifecycle.errors import SetupError
from vega_celery.lifecycle.flow import Rate
from vega_celery.runtime import checks
from vega_celery.runtime.tracked import TaskOptions, Tracked

KEYS = ("throttle_key", "fair_key")
NONE = dict.fromkeys(("throttle", *KEYS))
"""The options of a call that has no flow control, whatever its task's decorator says."""

_parse = lru_cache(maxsize=256)(Rate.parse)


def check_decorator(declared: TaskOptions, function: Callable[..., Any]) -> None:
    for option in KEYS:
        keys.check_format(option, getattr(declared, option), function)
    _check_throttle(declared.throttle, declared.throttle_key)


def refuse_attributes(task: Any) -> None:
    """Celery's own decorator, a base class and `task_annotations` set only an attribute, which limits nothing."""
    for option in NONE:
        if isinstance(getattr(task, option, None), str) and getattr(task.vega_options, option) is None:
            raise SetupError(
                f"{task.name} has {option!r} as an attribute, where it has no effect: give it to @vega.task or "
                "@vega_celery.shared_task, or rename it if it is your own"
            )


def refuse_with_no_row(name: str, options: Mapping[str, Any]) -> None:
    """For the options that reach Celery's sender, which would send the task with no limit."""
    for option in NONE:
        if options.get(option) is not None:
            raise TypeError(f"{option}= needs a row: decorate {name} with @vega.task, and call its own apply_async()")


def refuse_many_calls_in_one(task: Tracked, method: str) -> None:
    """Celery's `map`, `starmap` and `chunks` call the function again and again inside one task of their own."""
    if task.vega_options.throttle is not None:
        raise TypeError(f"{task.name}.{method}() would run it past its throttle: use vega.map or vega.wait_all")


class FlowOptions:
    """The flow control of one call. Each option of the call takes the place of the decorator's."""

    def __init__(self, declared: TaskOptions, given: Mapping[str, Any]) -> None:
        self.rate = _check_throttle(given.get("throttle", declared.throttle), given.get("throttle_key"))
        self._keys = {option: stored_key(option, given[option]) for option in KEYS if option in given}
        wanted = KEYS if self.rate else ["fair_key"]
        self._formats = {it: getattr(declared, it) for it in wanted if it not in given and getattr(declared, it)}

    @property
    def depends_on_arguments(self) -> bool:
        return bool(self._formats)

    @property
    def has_fair_key(self) -> bool:
        return "fair_key" in self._formats or self._keys.get("fair_key") is not None

    def columns(self, task_name: str, from_arguments: Callable[[str, Any], Any]) -> dict[str, Any]:
        """`from_arguments(option, key)` applies one of the decorator's keys to the call."""
        made = self._keys | {it: stored_key(it, from_arguments(it, key)) for it, key in self._formats.items()}
        if self.rate is None:
            return {"fair_key": made.get("fair_key")}
        throttle = {"throttle_claims": self.rate.claims, "throttle_period": self.rate.period}
        return {**made, **throttle, "throttle_key": made.get("throttle_key") or keys.stored(task_name)}


def stored_key(option: str, key: Any) -> str | None:
    """A tenant's or an account's id is often a number or a UUID, so those are taken as their text."""
    if key is None:
        return None
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
        error_class = ValueError if key == "" else TypeError
        raise error_class(f"{option} must be a non-empty string, not {checks.brief(key)}")
    return keys.stored(key if isinstance(key, str) else str(key))


def _check_throttle(throttle: Any, throttle_key: Any) -> Rate | None:
    if throttle is None:
        if throttle_key is not None:
            raise ValueError("throttle_key needs a throttle, such as throttle='10/s'")
        return None
    if not isinstance(throttle, str):
        raise TypeError(f"throttle must be a count and a period, such as '10/s', not {checks.brief(throttle)}")
    try:
        return _parse(throttle)
    except ValueError as error:
        raise ValueError(f"throttle {checks.brief(throttle)} is no rate: {error}") from None
