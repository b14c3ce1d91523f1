"""A virtual host of the tests' own, on the RabbitMQ that runs on this machine or else on one that is started."""

import os
import signal
import socket
import subprocess
import uuid
from contextlib import closing, contextmanager

from tests.support import servers

_PORT = 5672


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _control(*arguments):
    subprocess.run([servers.program("rabbitmqctl"), *arguments], check=True, capture_output=True)


class PortMapper(servers.Server):
    """Erlang would start one of its own, as a daemon that outlives the broker."""

    def command(self):
        return [servers.program("epmd"), "-address", "127.0.0.1", "-port", str(self.port)]

    def answers(self):
        return _listens(self.port)


class RabbitMQ(servers.Server):
    def __init__(self, mapper):
        super().__init__()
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
            "RABBITMQ_CONFIG_FILE": self.folder / "none",
            "RABBITMQ_CONF_ENV_FILE": self.folder / "none",
            "RABBITMQ_ALLOW_INPUT": "",
        }

    def command(self):
        # The one on Debian's PATH is a wrapper that changes user.
        debians = "/usr/lib/rabbitmq/bin/rabbitmq-server"
        server = debians if os.path.exists(debians) else servers.program("rabbitmq-server")
        return ["env", *(f"{name}={value}" for name, value in self._variables.items()), server]

    def answers(self):
        return _listens(self.port)

    def stop(self, how=signal.SIGTERM):
        """The script passes this one on to Erlang."""
        super().stop(how)


@contextmanager
def own_server():
    with closing(PortMapper()) as mapper, closing(RabbitMQ(mapper.start())) as server:
        yield f"amqp://guest:guest@127.0.0.1:{server.start().port}//"


@contextmanager
def virtual_host():
    """Its URL. Only root may control Debian's running broker."""
    if not _listens(_PORT) or os.geteuid() != 0:
        with own_server() as url:
            yield url
        return
    name = f"vega-{uuid.uuid4().hex}"
    _control("add_vhost", name)
    try:
        _control("set_permissions", "--vhost", name, "guest", ".*", ".*", ".*")
        yield f"amqp://guest:guest@127.0.0.1:{_PORT}/{name}"
    finally:
        _control("delete_vhost", name)
