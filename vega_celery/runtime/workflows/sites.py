"""Where in the user's code a call is made."""

import hashlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

_NOT_THE_BODY = ("vega_celery", "celery", "asyncio", "contextlib", "vine")


def of_the_user(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[FrameType, int]]:
    return (it for it in frames if it[0].f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_BODY)


def current(below: CodeType) -> str:
    """A digest of the user's frames under that code. Any change to one of their functions gives another."""
    frames = takewhile(lambda it: it[0].f_code is not below, traceback.walk_stack(sys._getframe(1)))
    lines = [(_digest(frame.f_code), line - frame.f_code.co_firstlineno) for frame, line in of_the_user(frames)]
    return hashlib.blake2b(repr(lines).encode(), digest_size=6).hexdigest()


@lru_cache(maxsize=1024)
def _digest(code: CodeType) -> str:
    return hashlib.blake2b(repr((code.co_name, code.co_names, code.co_code)).encode(), digest_size=8).hexdigest()
