"""Checks on what a caller passes. Each error names the option and the value."""

import math
import reprlib
from collections.abc import Iterable
from datetime import timedelta
from numbers import Real
from typing import Any

from vega_celery.lifecycle.errors import PayloadTooLarge
from vega_celery.lifecycle.workflows import Ruling

MAX_ID_LENGTH = 512
_MAX_COUNT = 1 << 62
_MAX_SECONDS = 3e10

brief = reprlib.repr


def seconds(name: str, value: Any, above_zero: bool = False, signed: bool = False) -> float:
    """A number or a timedelta, as seconds. `above_zero` refuses 0, and `signed` allows a negative value."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {brief(value)}")
    span = float(number)
    is_too_small = (span < 0 and not signed) or (span == 0 and above_zero)
    if not math.isfinite(span) or abs(span) > _MAX_SECONDS or is_too_small:
        least = "above 0" if above_zero else "0 or more"
        raise ValueError(f"{name} must be {least} seconds and under 900 years, not {brief(value)}")
    return span


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {brief(value)}")
    if not least <= value < _MAX_COUNT:
        upper_limit = ", and under 2**62" if value >= least else ""
        raise ValueError(f"{name} must be {least} or more{upper_limit}, not {brief(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


def word(name: str, value: Any, allowed: Iterable[str]) -> str:
    """The value, which must be one of the `allowed` words."""
    words = [str(word) for word in allowed]
    if not isinstance(value, str) or value not in words:
        raise ValueError(f"unknown {name} {brief(value)}: use one of {', '.join(words)}")
    return str(value)


def is_storable(text: str) -> bool:
    """Whether both databases can hold the text in an indexed column."""
    if len(text) > MAX_ID_LENGTH or "\0" in text:
        return False
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def identifier(name: str, value: Any) -> str:
    """The value, which must be a string that is not empty and can be stored in an indexed column."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {brief(value)}")
    if not value or not is_storable(value):
        raise ValueError(
            f"{name} must have 1 to {MAX_ID_LENGTH} characters, and no NUL or lone surrogate: {brief(value)}"
        )
    return value


def size(what: str, stored: bytes, limit: int) -> bytes:
    """Returns `stored`, or raises if it is longer than `limit`, which is `vega_max_payload_bytes`."""
    if len(stored) > limit:
        raise PayloadTooLarge(f"{what} came to {len(stored)} bytes, and vega_max_payload_bytes is {limit}")
    return stored


def rulings(repeat: str | Iterable[str], reuse: str | Iterable[str]) -> dict[str, Ruling]:
    """By a call's name. Each argument is one name or several."""
    found: dict[str, Ruling] = {}
    for ruling, names in ((Ruling.REPEAT, repeat), (Ruling.REUSE, reuse)):
        for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
            if found.setdefault(identifier(ruling.value, name), ruling) is not ruling:
                raise ValueError(f"{name!r} cannot be both repeated and reused")
    return found
