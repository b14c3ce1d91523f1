"""What the system tells of a socket that another thread reads and writes."""

import _socket
import select
import sys
from typing import NamedTuple

from vega_celery.store.connections.unpatched import unpatched

# Fields of Linux's tcp_info.
_MOVED = slice(120, 136)  # tcpi_bytes_acked and tcpi_bytes_received
_UNSENT = slice(144, 148)  # tcpi_notsent_bytes


class Counts(NamedTuple):
    moved: bytes  # changes whenever bytes are sent or received; empty off Linux, and on a Unix socket
    has_unsent: bool


def counts(sock: _socket.socket) -> Counts:
    if sys.platform != "linux" or sock.family == _socket.AF_UNIX:
        return Counts(b"", not _is_writable(sock))
    info = sock.getsockopt(_socket.IPPROTO_TCP, _socket.TCP_INFO, _UNSENT.stop)
    return Counts(info[_MOVED], any(info[_UNSENT]))


def _is_writable(sock: _socket.socket) -> bool:
    if sys.platform == "win32":
        return bool(unpatched("select", "select")([], [sock], [], 0)[1])
    poll = unpatched("select", "poll")()  # `select` takes no descriptor past 1023
    poll.register(sock, select.POLLOUT)
    return bool(poll.poll(0))
