"""RabbitMQ, started from the installed program on free loopback ports."""

import os
import signal
import socket
from contextlib import closing, contextmanager

from tests.conftest import require
from tests.support import servers, until


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class PortMapper(servers.Server):
    """Erlang would start one of its own, as a daemon that outlives the broker."""

    def command(self):
        return [servers.program("epmd"), "-address", "127.0.0.1", "-port", str(self.port)]

    def answers(self):
        return _listens(self.port)


class RabbitMQ(servers.Server):
    def __init__(self, mapper, settings):
        super().__init__()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}//"
        (self.folder / "rabbitmq.conf").write_text("".join(f"{name} = {value}\n" for name, value in settings.items()))
        self._variables = {
            "HOME": self.folder,
            "ERL_EPMD_PORT": mapper.port,
            "RABBITMQ_NODENAME": "vega@localhost",
            "RABBITMQ_NODE_IP_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODE_PORT": self.port,
            "RABBITMQ_DIST_PORT": servers.free_port(),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_MNESIA_BASE": self.folder,
            "RABBITMQ_LOG_BASE": self.folder,
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.folder / "plugins",
            "RABBITMQ_CONFIG_FILE": self.folder / "rabbitmq.conf",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_ALLOW_INPUT": "",
        }

    def command(self):
        # The one on Debian's PATH is a wrapper that changes user.
        debians = "/usr/lib/rabbitmq/bin/rabbitmq-server"
        server = debians if os.path.exists(debians) else servers.program("rabbitmq-server")
        return ["env", *(f"{name}={value}" for name, value in self._variables.items()), server]

    def answers(self):
        """Waits by itself, since on a busy machine Erlang can take longer to start than other waits allow."""
        until(lambda: _listens(self.port) or self.process.poll() is not None, "RabbitMQ to start", patience=100)
        return _listens(self.port)

    def stop(self, how=signal.SIGTERM):
        """The script passes this one on to Erlang."""
        super().stop(how)


@contextmanager
def own_server(**settings):
    """`settings` are those of rabbitmq.conf."""
    require("rabbitmq-server")
    with closing(PortMapper()) as mapper, closing(RabbitMQ(mapper.start(), settings)) as server:
        yield server.start()
