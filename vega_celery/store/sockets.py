"""Whether bytes move on a socket that another thread reads and writes."""

import _socket
import select
import sys
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from vega_celery.store.unpatched import unpatched

# Fields of Linux's tcp_info: tcpi_bytes_acked with tcpi_bytes_received, and tcpi_notsent_bytes.
_MOVED, _UNSENT = slice(120, 136), slice(144, 148)


class Counts(NamedTuple):
    moved: bytes  # empty off Linux, and on a Unix socket
    has_unsent: bool


def counts(own: Any) -> Counts:
    if sys.platform != "linux" or own.family == _socket.AF_UNIX:
        return Counts(b"", not _ready([], [own.fileno()], 0))
    info = own.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _UNSENT.stop)
    return Counts(info[_MOVED], any(info[_UNSENT]))


def moving(descriptors: Collection[int], seconds: float) -> set[int]:
    """Those that get data in this time, or room to write. The owner may be quicker for one piece, but not for all."""
    still, until = set(descriptors), time.monotonic() + seconds
    full = still - _ready([], still, 0)
    while still and (left := until - time.monotonic()) > 0:
        still -= _ready(still, full & still, left)
    return set(descriptors) - still


def _ready(to_read: Collection[int], to_write: Collection[int], seconds: float) -> set[int]:
    if sys.platform == "win32":
        readable, writable, _ = unpatched("select", "select")(to_read, to_write, [], seconds)
        return {*readable, *writable}
    poll = unpatched("select", "poll")()  # `select` takes no descriptor past 1023
    for it in {*to_read, *to_write}:
        poll.register(it, select.POLLIN * (it in to_read) | select.POLLOUT * (it in to_write))
    return {it for it, _ in poll.poll(seconds * 1000)}
