"""What the system tells of a socket that another thread reads and writes."""

import _socket
import select
import sys
from typing import Any, NamedTuple

from vega_celery.store.connections.unpatched import unpatched

# Fields of Linux's tcp_info: tcpi_bytes_acked with tcpi_bytes_received, and tcpi_notsent_bytes.
_MOVED, _UNSENT = slice(120, 136), slice(144, 148)


class Counts(NamedTuple):
    moved: bytes  # empty off Linux, and on a Unix socket
    has_unsent: bool


def counts(own: Any) -> Counts:
    if sys.platform != "linux" or own.family == _socket.AF_UNIX:
        return Counts(b"", not _has_room(own))
    info = own.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _UNSENT.stop)
    return Counts(info[_MOVED], any(info[_UNSENT]))


def _has_room(own: Any) -> bool:
    if sys.platform == "win32":
        return bool(unpatched("select", "select")([], [own], [], 0)[1])
    poll = unpatched("select", "poll")()  # `select` takes no descriptor past 1023
    poll.register(own, select.POLLOUT)
    return bool(poll.poll(0))
