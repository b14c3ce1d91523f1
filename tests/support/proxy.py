"""A proxy on loopback, whose open connections can go silent."""

import socket
import threading
import time
from contextlib import suppress


class Proxy:
    """Listens on `self.port`, or on a Unix socket at `path`, and forwards to `port`."""

    def __init__(self, port, path=None):
        self._upstream = port
        self._listener = socket.create_server(
            path or ("127.0.0.1", 0), family=socket.AF_UNIX if path else socket.AF_INET
        )
        self.port = None if path else self._listener.getsockname()[1]
        self.piece, self.pause = 1 << 16, 0  # the bytes that it reads at once, and its rest before a large piece
        self.bytes_until_stall = float("inf")  # then the connection that is in use stops being read
        self._links, self._triggers, self._lock = [], [], threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """Nothing more passes on the connections open now, not even a close. New ones work."""
        with self._lock:
            for link in self._links:
                link.is_silent = True

    def silence_after(self, words):
        """The next request that holds `words` reaches the server, and its connection goes silent before the reply.

        Returns an event that is set then.
        """
        happened = threading.Event()
        with self._lock:
            self._triggers.append((words, happened))
        return happened

    def close(self):
        _end(self._listener)
        with self._lock:
            links, self._links = self._links, []
        for link in links:
            link.close()

    def _accept(self):
        while True:
            try:
                client = self._listener.accept()[0]
            except OSError:
                return
            try:
                link = _Link(client, socket.create_connection(("127.0.0.1", self._upstream)))
            except OSError:
                _end(client)
                continue
            with self._lock:
                self._links = [*(other for other in self._links if not other.is_closed), link]
            for ends in ((link.client, link.server), (link.server, link.client)):
                threading.Thread(target=self._forward, args=(link, *ends), daemon=True).start()

    def _forward(self, link, source, sink):
        with suppress(OSError):
            while data := source.recv(self.piece):
                if not link.is_silent:
                    if self._triggers and source is link.client:
                        self._trigger(link, data)
                    if self.pause and len(data) > 10_000:
                        time.sleep(self.pause)
                    sink.sendall(data)
                    self.bytes_until_stall -= len(data)
                    if self.bytes_until_stall < 0:
                        self.bytes_until_stall, link.is_silent = float("inf"), True
                        return
        if not link.is_silent:
            link.close()

    def _trigger(self, link, request):
        with self._lock:
            if trigger := next((it for it in self._triggers if it[0] in request), None):
                self._triggers.remove(trigger)
                link.is_silent = True
                trigger[1].set()


class _Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.is_silent = self.is_closed = False
        for end in (it for it in (client, server) if it.family == socket.AF_INET):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        self.is_closed = True
        _end(self.client)
        _end(self.server)


def _end(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
    end.close()
