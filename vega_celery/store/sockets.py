"""Whether bytes move on a socket that another thread reads and writes."""

import _socket
import select
import sys
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from vega_celery.store.unpatched import unpatched

if sys.platform == "linux":
    import fcntl
    import termios

_GLANCE = 0.01
# Fields of Linux's tcp_info: tcpi_bytes_acked with tcpi_bytes_received, and tcpi_notsent_bytes.
_MOVED, _UNSENT = slice(120, 136), slice(144, 148)


class Counts(NamedTuple):
    moved: bytes  # empty off Linux, and on a Unix socket
    has_unsent: bool


def counts(own: Any) -> Counts:
    if sys.platform != "linux" or own.family == _socket.AF_UNIX:
        return Counts(b"", bool(_backlog(own.fileno())))
    info = own.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _UNSENT.stop)
    return Counts(info[_MOVED], any(info[_UNSENT]))


def moving(descriptors: Collection[int], seconds: float) -> set[int]:
    """Those that get data in this time, or whose backlog changes. The owner may hide one piece, but not all."""
    still, until = {it: _backlog(it) for it in descriptors}, time.monotonic() + seconds
    while still and time.monotonic() < until:
        readable = _ready(still, _GLANCE)
        still = {it: backlog for it, backlog in still.items() if it not in readable and _backlog(it) == backlog}
    return set(descriptors) - still.keys()


def _backlog(descriptor: int) -> int:
    """The bytes that the peer has not taken. Off Linux, only whether there is no room for more."""
    if sys.platform != "linux":
        return not _ready([descriptor], 0, to_write=True)
    return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def _ready(descriptors: Collection[int], seconds: float, to_write: bool = False) -> set[int]:
    if sys.platform == "win32":
        reading, writing = ([], descriptors) if to_write else (descriptors, [])
        return {it for found in unpatched("select", "select")(reading, writing, [], seconds) for it in found}
    poll = unpatched("select", "poll")()  # `select` takes no descriptor past 1023
    for it in descriptors:
        poll.register(it, select.POLLOUT if to_write else select.POLLIN)
    return {it for it, _ in poll.poll(seconds * 1000)}
