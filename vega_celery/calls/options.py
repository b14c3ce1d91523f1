"""Checks a call's options before Celery sees them, and refuses those that would be ignored."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime, timedelta, timezone
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NoReturn

from celery import Celery
from celery.utils.functional import maybe_list
from celery.utils.quorum_queues import detect_quorum_queues  # type: ignore[import-not-found,unused-ignore]
from kombu import compression

from vega_celery.runtime import checks
from vega_celery.runtime.broker import routing
from vega_celery.runtime.tracked import Tracked

# The options that vega-celery adds: to `apply_async`, to a task's decorator, and to a join.
OF_A_THROTTLE = ("throttle", "throttle_key")
_OF_BOTH = ("key", "on_conflict", "key_limit", *OF_A_THROTTLE, "fair_key")
OF_A_CALL = ("label", "meta", "after", "parent", *_OF_BOTH, "undo")
OF_A_TASK = (*_OF_BOTH, "max_recoveries", "cascade_errors", "aliases")

# The options that make up the rule of each kind of join.
_FIRST_WINS = ("cancel_rest", "deadline", "compensate")
_WAIT_ALL = (*_FIRST_WINS, "merge", "tolerate", "backup_after")
JOIN_RULES = {
    "wait_one": _FIRST_WINS,
    "wait_n": _FIRST_WINS,
    "wait_all": _WAIT_ALL,
    "open_join": _WAIT_ALL,
    "scope": _WAIT_ALL,
    "map": (*_WAIT_ALL, "max_parallel"),
}
SPANS_OF_TIME = ("deadline", "backup_after")  # those that may be a `timedelta`
OF_A_RULE = frozenset(name for names in JOIN_RULES.values() for name in names)
OF_A_JOIN = OF_A_RULE | {"then"}

# Celery's own options.
_OF_THE_PRODUCER = ("producer", "publisher", "connection")
OF_ONE_SEND = (*_OF_THE_PRODUCER, "add_to_parent")
_OF_CELERY = (
    "task_id", "countdown", "eta", "expires", "link", "link_error", "chain", "chord", "chord_size", "shadow",
    "group_id", "group_index", "root_id", "parent_id", "reply_to", "retries", "origin", "replaced_task_nesting",
    "time_limit", "soft_time_limit", "ignore_result", "argsrepr", "kwargsrepr", "stamped_headers", "headers",
    "queue", "exchange", "exchange_type", "routing_key", "priority", "router", "route_name", "declare",
    "serializer", "compression", "delivery_mode", "mandatory", "immediate", "expiration", "redelivered",
    "retry", "retry_policy", "timeout", "confirm_timeout", "correlation_id", "message_id", "user_id", "app_id",
    *OF_ONE_SEND,
)  # fmt: skip

_AT_A_CALL = frozenset({*OF_A_CALL, *_OF_CELERY})
_AT_A_JOIN = frozenset({*_AT_A_CALL, *OF_A_JOIN})
_ON_THE_DECORATOR = "give it to the task's decorator"


def refuse_at_call(task: Tracked, options: dict[str, Any]) -> None:
    """Raises for a misplaced or misspelt option of `apply_async`.

    A task that is tracked by name takes every option that Celery would, except for a misspelling of one of ours.
    """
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
    """Raises for a misplaced or misspelt option. The join's own rule has been taken out of `options` already."""
    if "timeout" in options:
        _refuse(kind, "timeout", "use deadline= for the whole join, or time_limit= for each branch")
    if kind == "scope" and (name := next((name for name in OF_A_THROTTLE if name in options), None)):
        _refuse(kind, name, "give it to the calls in the block")
    for name in _unknown(options, _AT_A_JOIN):
        if name in OF_A_TASK:
            _refuse(kind, name, _ON_THE_DECORATOR)
        _refuse_misspelt(kind, name, _AT_A_JOIN)
    if misplaced := next((name for name in options if name in OF_A_JOIN), None):
        _refuse(f"the signature of {kind}", misplaced, f"give it to {kind}.s(...)")


def refuse_on_decorator(function_name: str, options: Iterable[str], base: Callable[[], Any]) -> None:
    """Raises for a misplaced or misspelt option of a task's decorator.

    Celery makes every option an attribute of the task, so a name that the base class has is the application's own.
    """
    for name in options:
        is_suspect = name not in OF_A_TASK and (name in OF_A_JOIN or name in OF_A_CALL or _intended(name, OF_A_TASK))
        if not is_suspect or hasattr(base(), name):
            continue
        if name in OF_A_JOIN:
            _refuse(function_name, name, _only_for_joins(name))
        if name in OF_A_CALL:
            _refuse(function_name, name, "give it to apply_async")
        _refuse_misspelt(function_name, name, OF_A_TASK)


def for_celery(app: Celery[Any], options: dict[str, Any]) -> dict[str, Any]:
    """Checks a call's options, and returns those to give to Celery's `apply_async`."""
    given = {name: value for name, value in options.items() if name not in (*OF_A_CALL, *_OF_THE_PRODUCER)}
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


def _when_due(app: Celery[Any], given: dict[str, Any]) -> dict[str, Any]:
    """The options that make Celery put the call's countdown or eta into the message."""
    name = "countdown" if given.get("countdown") else "eta"
    due = _time(app, name, given[name])
    if not detect_quorum_queues(app, "amqp")[0]:
        return {"countdown": None, "eta": due} if isinstance(due, datetime) else {"countdown": due}
    # Given either option, Celery would route the task through RabbitMQ's delay queues, after its wait in the database.
    eta = due if isinstance(due, datetime) else _from_now(app, due)
    return {"countdown": None, "eta": None, "headers": {**(given.get("headers") or {}), "eta": eta.isoformat()}}


def _time(app: Celery[Any], name: str, value: Any) -> datetime | float:
    """A moment, or a number of seconds from now.

    Seconds become a moment if the clocks change in between, since Celery 5.6 adds them to the wall-clock time.
    """
    if name == "eta" or (name == "expires" and isinstance(value, datetime | str)):
        return routing.moment(app, name, value)
    seconds = checks.seconds(name, value, signed=True)
    exact = _from_now(app, seconds)
    if (app.now() + timedelta(seconds=seconds)).utcoffset() == app.now().utcoffset() == exact.utcoffset():
        return seconds if isinstance(value, timedelta) else value
    return exact


def _from_now(app: Celery[Any], seconds: float) -> datetime:
    """The moment after that many real seconds, with the UTC offset that the app's time zone has then."""
    now: datetime = app.now()
    later = now.astimezone(timezone.utc) + timedelta(seconds=seconds)
    offset = later.astimezone(now.tzinfo).utcoffset() or timedelta()
    return later.astimezone(timezone(offset))


def _unknown(options: dict[str, Any], known: Collection[str]) -> list[str]:
    return [name for name in options if name not in known and name not in (options.get("stamped_headers") or ())]


def _only_for_joins(name: str) -> str:
    if name == "deadline":
        return "only a join takes it; use time_limit= or expires="
    return "only a join takes it"


def _refuse_misspelt(owner: str, name: str, known: tuple[str, ...] | frozenset[str]) -> None:
    if intended := _intended(name, known):
        _refuse(owner, name, f"did you mean {intended!r}?")


@lru_cache(maxsize=256)
def _intended(name: str, known: Collection[str]) -> str | None:
    """The known option that `name` is a misspelling of, if any.

    Only a slip of a letter or two counts, since a transport or an add-on may have options of its own.
    """
    of_like_length = [option for option in known if abs(len(option) - len(name)) <= 1]
    anagrams = [option for option in of_like_length if sorted(option) == sorted(name)]
    matches = get_close_matches(name.lower(), of_like_length, n=1, cutoff=0.82)
    if not matches:
        matches = get_close_matches(name, anagrams, n=1, cutoff=0.6)
    return matches[0] if matches else None


def _refuse(owner: str, name: str, advice: str) -> NoReturn:
    raise TypeError(f"{owner} has no option {name!r}: {advice}")
