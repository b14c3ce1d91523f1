"""Checks a call's options before Celery sees them, and refuses those that would be ignored."""

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, timedelta, timezone
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NoReturn

from celery.utils.functional import maybe_list
from celery.utils.quorum_queues import detect_quorum_queues  # type: ignore[import-not-found,unused-ignore]
from kombu import compression

from vega_celery.runtime import checks
from vega_celery.runtime.broker import routing

OF_A_CALL = ("label", "meta", "after", "parent", "key", "on_conflict", "key_limit")
OF_A_TASK = ("key", "on_conflict", "key_limit", "max_recoveries", "cascade_errors")
OF_A_JOIN = ("then", "merge", "tolerate", "cancel_rest", "deadline", "backup_after", "compensate", "max_parallel")
OF_ONE_SEND = ("producer", "publisher", "connection", "add_to_parent")
_CELERYS = (
    *("task_id", "countdown", "eta", "expires", "link", "link_error", "chain", "chord", "chord_size", "shadow"),
    *("group_id", "group_index", "root_id", "parent_id", "reply_to", "retries", "origin", "replaced_task_nesting"),
    *("time_limit", "soft_time_limit", "ignore_result", "argsrepr", "kwargsrepr", "stamped_headers", "headers"),
    *("queue", "exchange", "exchange_type", "routing_key", "priority", "router", "route_name", "declare"),
    *("serializer", "compression", "delivery_mode", "mandatory", "immediate", "expiration", "redelivered"),
    *("retry", "retry_policy", "timeout", "confirm_timeout", "correlation_id", "message_id", "user_id", "app_id"),
    *OF_ONE_SEND,
)
_AT_A_CALL = frozenset({*OF_A_CALL, *_CELERYS})
_AT_A_JOIN = frozenset({*_AT_A_CALL, *OF_A_JOIN})
_ON_THE_DECORATOR = "give it to the task's decorator"


def refuse_at_call(task: Any, options: dict[str, Any]) -> None:
    """A task that is tracked by name keeps every option that Celery would take, but for a misspelt one of ours."""
    is_by_name = task.vega_options.by_name
    for name in _unknown(options, _AT_A_CALL):
        if is_by_name:
            _refuse_misspelt(task.name, name, OF_A_CALL)
        elif name in OF_A_JOIN:
            _refuse(task.name, name, _only_for_joins(name))
        elif name in OF_A_TASK:
            _refuse(task.name, name, _ON_THE_DECORATOR)
        else:
            _refuse_misspelt(task.name, name, _AT_A_CALL)


def refuse_at_join(kind: str, options: dict[str, Any]) -> None:
    if "timeout" in options:
        _refuse(kind, "timeout", "use deadline= for the whole join, or time_limit= for each branch")
    for name in _unknown(options, _AT_A_JOIN):
        if name in OF_A_TASK:
            _refuse(kind, name, _ON_THE_DECORATOR)
        _refuse_misspelt(kind, name, _AT_A_JOIN)
    if misplaced := next((name for name in options if name in OF_A_JOIN), None):
        _refuse(f"the signature of {kind}", misplaced, f"give it to {kind}.s(...)")


def refuse_on_decorator(function_name: str, options: Iterable[str], base: Callable[[], Any]) -> None:
    """Celery makes any option an attribute of the task, so one that the base class has is the app's own."""
    for name in options:
        is_suspect = name not in OF_A_TASK and (name in OF_A_JOIN or name in OF_A_CALL or _meant(name, OF_A_TASK))
        if not is_suspect or hasattr(base(), name):
            continue
        if name in OF_A_JOIN:
            _refuse(function_name, name, _only_for_joins(name))
        if name in OF_A_CALL:
            _refuse(function_name, name, "give it to apply_async")
        _refuse_misspelt(function_name, name, OF_A_TASK)


def for_celery(app: Any, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if name not in (*OF_A_CALL, *OF_ONE_SEND[:3])}
    for name in ("time_limit", "soft_time_limit"):
        if given.get(name) is not None:
            checks.seconds(name, given[name])
    for name in ("retries", "priority"):
        if given.get(name) is not None:
            checks.count(name, given[name])
    if given.get("compression"):
        try:
            compression.get_encoder(given["compression"])
        except (KeyError, TypeError):
            raise ValueError(f"unknown compression {checks.brief(given['compression'])}") from None
    if not isinstance(given.get("headers"), dict | None):
        raise TypeError(f"headers must be a dict, not {checks.brief(given['headers'])}")
    if given.get("expires") is not None:
        given["expires"] = _time(app, "expires", given["expires"])
    if given.get("countdown") or given.get("eta") is not None:
        given |= _when_due(app, given)
    return given


def check_links(options: Mapping[str, Any]) -> None:
    for name in ("link", "link_error"):
        if not all(isinstance(link, dict) for link in maybe_list(options.get(name)) or ()):
            raise TypeError(f"{name} takes a signature or a list of them, not {checks.brief(options[name])}")


def _when_due(app: Any, given: dict[str, Any]) -> dict[str, Any]:
    name = "countdown" if given.get("countdown") else "eta"
    due = _time(app, name, given[name])
    if not detect_quorum_queues(app, "amqp")[0]:
        return {"countdown": None, "eta": due} if isinstance(due, datetime) else {"countdown": due}
    # Celery would route it through RabbitMQ's delay queues, after it has waited in the database.
    eta = due if isinstance(due, datetime) else _from_now(app, due)
    return {"countdown": None, "eta": None, "headers": {**(given.get("headers") or {}), "eta": eta.isoformat()}}


def _time(app: Any, name: str, value: Any) -> datetime | float:
    """Seconds stay seconds, except where the clocks change: Celery 5.6 adds them to the time on the wall."""
    if name == "eta" or (name == "expires" and isinstance(value, datetime | str)):
        return routing.moment(app, name, value)
    seconds = checks.seconds(name, value, signed=True)
    exact = _from_now(app, seconds)
    if (app.now() + timedelta(seconds=seconds)).utcoffset() == app.now().utcoffset() == exact.utcoffset():
        return seconds if isinstance(value, timedelta) else value
    return exact


def _from_now(app: Any, seconds: float) -> datetime:
    now: datetime = app.now()
    later = now.astimezone(timezone.utc) + timedelta(seconds=seconds)
    return later.astimezone(timezone(later.astimezone(now.tzinfo).utcoffset() or timedelta()))


def _unknown(options: dict[str, Any], known: Collection[str]) -> list[str]:
    return [name for name in options if name not in known and name not in (options.get("stamped_headers") or ())]


def _only_for_joins(name: str) -> str:
    return "only a join takes it" + "; use time_limit= or expires=" * (name == "deadline")


def _refuse_misspelt(owner: str, name: str, known: tuple[str, ...] | frozenset[str]) -> None:
    if meant := _meant(name, known):
        _refuse(owner, name, f"did you mean {meant!r}?")


@lru_cache(maxsize=256)
def _meant(name: str, known: Collection[str]) -> str | None:
    """Only a slip of a letter or two counts, since a transport or an add-on may have options of its own."""
    alike = [it for it in known if abs(len(it) - len(name)) <= 1]
    swapped = [it for it in alike if sorted(it) == sorted(name)]
    return next(iter(get_close_matches(name.lower(), alike, 1, 0.82) or get_close_matches(name, swapped, 1, 0.6)), None)


def _refuse(owner: str, name: str, advice: str) -> NoReturn:
    raise TypeError(f"{owner} has no option {name!r}: {advice}")
