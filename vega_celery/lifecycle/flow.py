"""Flow control: a throttle's rate, and the lines in which tasks are held back.

A *line* has the waiting tasks of one app, queue, fair key and throttle key, oldest first. It waits for one of two
things. A *turn* is a fair key's place in its queue's rotation. A *throttle* has the lines that found their limit used
up, and the time at which to look again. A task that is let through has a *pass* until it is claimed.
"""

import hashlib
import json
import re
from fractions import Fraction
from typing import NamedTuple

from vega_celery.lifecycle.states import Word

NO_KEY = ""
"""In a line, in place of a fair key or a throttle key."""
FIRST = 0.0
"""The turn of the tasks that have no fair key. They are not in the rotation, and need no place."""

LEAD = 0.1
"""A task may be sent this many seconds before its throttle has room, so that no room is lost to its message's trip."""

_UNITS: dict[str, tuple[Fraction | int, tuple[str, ...]]] = {
    "ms": (Fraction(1, 1000), ("ms", "msec", "millisecond")),
    "s": (1, ("s", "sec", "second")),
    "m": (60, ("m", "min", "minute")),
    "h": (3600, ("h", "hr", "hour")),
    "d": (86400, ("d", "day")),
    "w": (7 * 86400, ("w", "wk", "week")),
}
_SECONDS = {name + plural: size for size, names in _UNITS.values() for name in names for plural in ("s", "")}
_SECONDS["ms"] = _UNITS["ms"][0]  # and not the plural of "m"
_NUMBER = r"[-+]?(?:[1-9]\d{0,2}(?:[,_]\d{3})+|\d+\.?\d*|\.\d+)"
_RATE = re.compile(
    rf"({_NUMBER})(?: ?(?:req|request|call|task)s?)?(?: ?/ ?| (?:per|every|in|an?) )({_NUMBER})? ?([a-z]+)", re.ASCII
)
_LONGEST_TEXT = 100
_MOST = 1_000_000_000
_LONGEST_PERIOD = 366 * 86400


class HeldBy(Word):
    """Why a task is held back."""

    PAUSE = "pause"
    THROTTLE = "throttle"
    TURN = "turn"


class Rate(NamedTuple):
    """At most `claims` in any `period` of that many seconds."""

    claims: int
    period: float

    @classmethod
    def parse(cls, text: str) -> "Rate":
        """Raises a `ValueError` that says what is wrong with the text."""
        found = _RATE.fullmatch(" ".join(text.lower().split())) if len(text) <= _LONGEST_TEXT else None
        if found is None:
            raise ValueError("write a count and a period, such as '10/s', '600/minute' or '5/10s'")
        claims, units = (Fraction(re.sub("[,_]", "", number or "1")) for number in found.group(1, 2))
        if found[3] not in _SECONDS:
            raise ValueError(f"{found[3]!r} is no unit: use {', '.join(_UNITS)}, or their names")
        period = units * _SECONDS[found[3]]
        if claims <= 0 or period <= 0:
            raise ValueError("its count and its period must be above 0")
        if claims < 1:
            claims, period = Fraction(1), period / claims
        if claims.denominator > 1:
            whole = cls(claims.numerator, float(period * claims.denominator))
            raise ValueError(f"its count must be whole, as in '{whole}'")
        if claims > _MOST or not _SECONDS["ms"] <= period <= _LONGEST_PERIOD:
            raise ValueError(f"its count must be at most {_MOST:,}, and its period from 1 ms to 366 days")
        return cls(int(claims), float(period))

    def __str__(self) -> str:
        whole = ((unit, self.period / size) for unit, (size, _) in reversed(_UNITS.items()) if size >= 1)
        unit, units = next((it for it in whole if it[1].is_integer()), ("s", self.period))
        return f"{self.claims}/{'' if units == 1 else f'{units:.9g}'}{unit}"


class LineName(NamedTuple):
    """What the tasks of one line share. An empty part is one that they do not have."""

    app: str
    queue: str
    fair_key: str
    throttle_key: str

    @property
    def id(self) -> str:
        """Of the line. It is stored, so it must not change between releases."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:32]

    @property
    def turn_id(self) -> str:
        return self._replace(throttle_key=NO_KEY).id

    @property
    def throttle_id(self) -> str:
        """It is also the id of the throttle's line that has no fair key."""
        return self._replace(fair_key=NO_KEY).id


class Waiter(NamedTuple):
    """A task that wants to be let through."""

    seq: int
    task_id: str
    stripe: int
    line: LineName
    rate: Rate | None
