"""Parses durations, states and values as people type them."""

import json
import math
import re
from typing import Any

from vega_celery.lifecycle.states import ACTIVE, FINAL, PARKED, WAITING, State

_UNIT_WORDS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_SECONDS_PER_UNIT = {word: seconds for seconds, words in _UNIT_WORDS.items() for word in words.split()}
_NUMBER = r"(?:\d{1,12}(?:\.\d+)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")

_GROUPS = {
    "parked": PARKED,
    "waiting": WAITING,
    "active": ACTIVE,
    "unfinished": WAITING | ACTIVE,
    "finished": FINAL,
    "final": FINAL,
}
_SPELLINGS = {
    State.PARKED_DEPS: "deps",
    State.PARKED_COORDINATOR: "coordinator",
    State.RUNNING: "started",
    State.CANCELLING: "canceling",
    State.SUCCESS: "succeeded successful ok",
    State.ERROR: "errors failed failure",
    State.CANCELLED: "canceled revoked",
}
_STATES_BY_WORD = {
    **{state.value: frozenset({state}) for state in State},
    **{word: frozenset({state}) for state, words in _SPELLINGS.items() for word in words.split()},
    **_GROUPS,
    "pending": WAITING,
}


def duration(text: str) -> float:
    """Seconds, from `90`, `90m`, `1h30m` or `2 days`."""
    lowered = text.strip().lower()
    if re.fullmatch(_NUMBER, lowered):
        return float(lowered)
    parts = _PART.findall(lowered)
    if not parts or _PART.sub("", lowered) or any(unit not in _SECONDS_PER_UNIT for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration such as 30s, 90m, 1h30m or 7d")
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def states(text: str) -> list[State]:
    """The states that comma-separated words name, in any case: states, groups of states, or Celery's names."""
    found: set[State] = set()
    for word in text.split(","):
        meant = _STATES_BY_WORD.get(re.sub(r"[-_ ]", ":", word.strip().lower()))
        if word.strip().lower() == "held":
            raise ValueError("held is not a state, but a filter of its own: --held")
        if meant is None:
            raise ValueError(f"unknown state {word.strip()!r}: use one of {', '.join([*State, *_GROUPS])}")
        found |= meant
    return [state for state in State if state in found]


def json_value(text: str) -> Any:
    """Strict JSON, so no NaN and no infinity."""

    def finite(word: str) -> float:
        if not math.isfinite(number := float(word)):
            raise ValueError(f"{word[:40]} is not a finite number")
        return number

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    except ValueError as error:
        hint = """. Text needs double quotes, as in "paid" or, in a shell, '"paid"'""" * text.lstrip()[:1].isalpha()
        raise ValueError(f"the value is not JSON: {error}{hint}") from None
