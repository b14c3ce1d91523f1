"""Where in the user's code a call is made. A site has a digest and a line for each frame, the outermost first."""

import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType

_NOT_THE_BODY = ("vega_celery", "celery", "asyncio", "contextlib", "vine")
_MOST_FRAMES = 16


def of_the_user(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[FrameType, int]]:
    return (it for it in frames if _is_the_users(it[0].f_globals.get("__name__", "")))


def current(below: CodeType) -> str:
    """The user's frames under that code. Any change to one of their functions gives another site."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not below:
        if _is_the_users(frame.f_globals.get("__name__", "")):
            lines.append(f"{_digest(code)}:{frame.f_lineno - code.co_firstlineno}")
        frame = frame.f_back
    return "/".join(lines[: -_MOST_FRAMES - 1 : -1])


def body_of(site: str | None) -> str:
    """The digest of the outermost function."""
    return (site or "").partition(":")[0]


def are_apart(one: str | None, other: str | None) -> bool:
    """Whether the sites part at two lines of the same code. Otherwise a deploy may have made one into the other."""
    for mine, theirs in zip((one or "").split("/"), (other or "").split("/"), strict=False):
        if mine != theirs:
            return body_of(mine) == body_of(theirs)
    return False


@lru_cache(maxsize=1024)
def _is_the_users(module: str) -> bool:
    return module.partition(".")[0] not in _NOT_THE_BODY


@lru_cache(maxsize=1024)
def _digest(code: CodeType) -> str:
    parts = (code.co_name, code.co_names, code.co_code, code.co_linetable)
    return hashlib.blake2b(repr(parts).encode(), digest_size=4).hexdigest()
