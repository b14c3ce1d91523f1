"""Parses durations and states as people type them."""

import re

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
        if meant is None:
            raise ValueError(f"unknown state {word.strip()!r}: use one of {', '.join([*State, *_GROUPS])}")
        found |= meant
    return [state for state in State if state in found]
