"""Checks a task's key, and makes it from the call's options or from the decorator's format string or function."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from importlib import import_module
from itertools import count
from string import Formatter
from typing import Any, NoReturn, get_args, get_type_hints

from vega_celery.lifecycle.drafts import Policy
from vega_celery.runtime import checks, time_limits
from vega_celery.runtime.tracked import Arguments, AsModels, Key, Tracked

_signature = lru_cache(maxsize=1024)(inspect.signature)


class Pending:
    """Takes the place of an argument that a join or a chain will give later. Using it in a key raises."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"{self._what} cannot be made from an argument that is not known until a join or chain gives it"
        )

    __format__ = __str__ = __repr__ = __getitem__ = __iter__ = __len__ = __getattr__ = _refuse


def check_format(option: str, key: Key, function: Callable[..., Any]) -> None:
    """Raises unless the decorator's key is None, a function, or a format string that fits the task's parameters."""
    if key is None or callable(key):
        return
    if not isinstance(key, str):
        raise TypeError(f"{option} must be a format string or a function, not {checks.brief(key)}")
    if not key:
        raise ValueError(f"{option} must be a non-empty string, not ''")
    parameters = inspect.signature(function).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    try:
        fields = list(_fields(key))
    except ValueError as error:
        raise ValueError(f"{option} {key!r} is no format string: {error}") from None
    unnumbered = count()
    for field in fields:
        name = re.split(r"[.\[]", field)[0] or str(next(unnumbered))
        if name.isdigit():
            fits = int(name) < len(parameters) or inspect.Parameter.VAR_POSITIONAL in kinds
        else:
            fits = name in parameters or inspect.Parameter.VAR_KEYWORD in kinds
        if not fits:
            raise ValueError(f"{option} {key!r} names {name!r}, which is no argument of {function.__name__}")


def _fields(format_string: str) -> Iterator[str]:
    for _, field, specification, _ in Formatter().parse(format_string):
        if field is not None:
            yield field
            yield from _fields(specification or "")


def from_arguments(
    option: str, key: Key, task: Tracked, forms: list[Arguments], as_models: AsModels | None
) -> str | None:
    """The key, made from the first form of the arguments that fits it.

    The forms that are tried first are the same however the call came, so that equal calls get equal keys.
    """
    validation_error: ValueError | None = None
    try:
        if as_models is not None:
            forms = [as_models(task, *forms[0]), *forms]
    except ValueError as error:
        validation_error = error
    for args, kwargs in forms:
        try:
            return _apply_key(option, key, task.run, args, kwargs)
        except Exception as error:
            time_limits.reraise(error)
            key_error = error
    raise validation_error or key_error


def _apply_key(option: str, key: Key, run: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    if key is None or callable(key):
        return key(*args, **kwargs) if key else key
    bound = _signature(run).bind(*args, **kwargs)
    bound.apply_defaults()
    try:
        return key.format(*bound.args, **{**bound.arguments, **bound.kwargs})
    except (LookupError, AttributeError) as error:
        raise ValueError(f"{option} {key!r} does not fit these arguments: {type(error).__name__}: {error}") from None


def models_for(function: Callable[..., Any], context: dict[str, Any] | None) -> AsModels:
    """A function that turns the arguments of a `pydantic=True` task into the models that its body gets."""
    pydantic = import_module("pydantic")

    @cache
    def models() -> dict[str, Any]:
        try:
            hints = get_type_hints(function)
        except (NameError, AttributeError, TypeError):
            hints = function.__annotations__
        by_parameter = {}
        for name, hint in hints.items():
            for candidate in (hint, *get_args(hint)):
                if isinstance(candidate, type(pydantic.BaseModel)):
                    by_parameter[name] = candidate
        return by_parameter

    def as_models(task: Tracked, args: Any, kwargs: Any) -> Arguments:
        bound = inspect.signature(task.run).bind(*args, **kwargs)
        full_context = {**(context or {}), "celery_app": task.app, "celery_task_name": task.name}
        for name, model in models().items():
            if type(bound.arguments.get(name)) is dict:
                bound.arguments[name] = model.model_validate(bound.arguments[name], context=full_context)
        return bound.args, bound.kwargs

    return as_models


def columns(key: Any, on_conflict: Any, key_limit: Any) -> dict[str, Any]:
    """Checks a key and its options, and gives their columns."""
    policy = check_policy(on_conflict, key_limit)
    if key is None:
        return {}
    if not isinstance(key, str) or not key:
        error_class = ValueError if key == "" else TypeError
        raise error_class(f"key must be a non-empty string, not {checks.brief(key)}")
    return {"key": stored(key), "key_policy": policy, "key_limit": key_limit}


def check_policy(on_conflict: Any, key_limit: Any) -> str:
    """Returns the value of the `Policy`, which is "queue" by default."""
    policy = Policy.QUEUE.value if on_conflict is None else checks.word("on_conflict", on_conflict, Policy)
    if key_limit is not None and checks.count("key_limit", key_limit, 1) > 1 and policy != Policy.QUEUE:
        raise ValueError(f"key_limit={key_limit} works only with on_conflict='queue', not {policy!r}")
    return policy


def stored(key: str) -> str:
    """The key as it is stored. Keys come from users' data, so one that no index can hold is shortened, not refused."""
    if checks.is_storable(key):
        return key
    return f"{ascii(key[:100])[1:101]}#{hashlib.sha256(key.encode('utf-8', 'surrogatepass')).hexdigest()}"
