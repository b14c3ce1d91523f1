"""Stands between clients and a server on loopback: delays each round trip, and counts what passes."""

import socket
import struct
import threading
import time
from contextlib import suppress

_READY_FOR_QUERY = b"Z" + struct.pack("!I", 5)


class Proxy:
    def __init__(self, port, delay):
        self._port, self._delay = port, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.round_trips = self.connections = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._ask, args=(client, server), daemon=True).start()
                threading.Thread(target=self._answer, args=(server, client), daemon=True).start()

    def _ask(self, client, server):
        self.connections += 1
        with suppress(OSError):
            while data := client.recv(1 << 20):
                server.sendall(data)
        self.connections -= 1
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client):
        with suppress(OSError), client, server:
            while data := server.recv(1 << 20):
                if self._is_answer(data):
                    self.round_trips += 1
                    time.sleep(self._delay)
                client.sendall(data)

    def _is_answer(self, data):
        """PostgreSQL ends each round trip with ReadyForQuery. A notification comes by itself."""
        return data[-6:-1] == _READY_FOR_QUERY or data.startswith(b"A\0\0\0")


class RedisProxy(Proxy):
    def _is_answer(self, data):
        return data.endswith(b"\r\n")
