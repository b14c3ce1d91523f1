"""A task's key, from the call or from its decorator."""

import hashlib
import inspect
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from string import Formatter
from typing import Any, NoReturn, get_args, get_type_hints

from vega_celery.lifecycle.drafts import Policy
from vega_celery.runtime import checks, time_limits
from vega_celery.runtime.tracked import Arguments, AsModels, Key


class Pending:
    """Stands for an argument that a join or a chain will give later."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("a key cannot be made from an argument that is not known until a join or chain gives it")

    __format__ = __str__ = __repr__ = __getitem__ = __iter__ = __len__ = __getattr__ = _refuse


def check_format(key: Key, function: Callable[..., Any]) -> None:
    if key is None or callable(key):
        return
    if not isinstance(key, str):
        raise TypeError(f"key must be a format string or a function, not {checks.brief(key)}")
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    try:
        fields = [field for _, field, _, _ in Formatter().parse(key)]
    except ValueError as error:
        raise ValueError(f"key {key!r} is no format string: {error}") from None
    for field in fields:
        name = re.split(r"[.\[]", field or "")[0]
        if name and not name.isdigit() and name not in parameters:
            raise ValueError(f"key {key!r} names {name!r}, which is no argument of {function.__name__}")


def from_arguments(key: Key, task: Any, forms: list[Arguments], as_models: AsModels | None) -> str | None:
    """By the first form of the arguments that fits the key. The first ones are the same however the call came."""
    invalid: ValueError | None = None
    try:
        forms = forms if as_models is None else [as_models(task, *forms[0]), *forms]
    except ValueError as error:
        invalid = error
    for args, kwargs in forms:
        try:
            return _applied(key, task.run, args, kwargs)
        except Exception as error:
            time_limits.reraise(error)
            misfit = error
    raise invalid or misfit


def _applied(key: Key, run: Callable[..., Any], args: Any, kwargs: Any) -> str | None:
    if key is None or callable(key):
        return key and key(*args, **kwargs)
    bound = inspect.signature(run).bind(*args, **kwargs)
    bound.apply_defaults()
    try:
        return key.format(*bound.args, **{**bound.arguments, **bound.kwargs})
    except (LookupError, AttributeError) as error:
        raise ValueError(f"key {key!r} does not fit these arguments: {type(error).__name__}: {error}") from None


def models_for(function: Callable[..., Any], context: dict[str, Any] | None) -> AsModels:
    """Gives the arguments of a `pydantic=True` task as its body gets them."""
    pydantic = import_module("pydantic")

    @cache
    def models() -> dict[str, Any]:
        try:
            hints = get_type_hints(function)
        except (NameError, AttributeError, TypeError):
            hints = function.__annotations__
        kinds = ((name, it) for name, hint in hints.items() for it in (hint, *get_args(hint)))
        return {name: it for name, it in kinds if isinstance(it, type(pydantic.BaseModel))}

    def as_models(task: Any, args: Any, kwargs: Any) -> Arguments:
        bound = inspect.signature(task.run).bind(*args, **kwargs)
        known = {**(context or {}), "celery_app": task.app, "celery_task_name": task.name}
        for name, model in models().items():
            if type(bound.arguments.get(name)) is dict:
                bound.arguments[name] = model.model_validate(bound.arguments[name], context=known)
        return bound.args, bound.kwargs

    return as_models


def columns(key: Any, on_conflict: Any, key_limit: Any) -> dict[str, Any]:
    policy = check_policy(on_conflict, key_limit)
    if key is None:
        return {}
    if not isinstance(key, str) or not key:
        raise (ValueError if key == "" else TypeError)(f"key must be a non-empty string, not {checks.brief(key)}")
    return {"key": stored(key), "key_policy": policy, "key_limit": key_limit}


def check_policy(on_conflict: Any, key_limit: Any) -> str:
    policy = Policy.QUEUE.value if on_conflict is None else checks.word("on_conflict", on_conflict, Policy)
    if key_limit is not None and checks.count("key_limit", key_limit, 1) > 1 and policy != Policy.QUEUE:
        raise ValueError(f"key_limit={key_limit} works only with on_conflict='queue', not {policy!r}")
    return policy


def stored(key: str) -> str:
    """Keys are made from users' data, so one that no index can hold is shortened, not refused."""
    if checks.is_storable(key):
        return key
    return f"{ascii(key[:100])[1:101]}#{hashlib.sha256(key.encode('utf-8', 'surrogatepass')).hexdigest()}"
