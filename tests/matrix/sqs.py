"""Moto's SQS on a loopback port, and a proxy that can answer 503 in its place. Nothing here reaches AWS."""

import http.client
import os
import socket
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import servers

_REGION, _DUMMY = "us-east-1", "testing"


class Moto(servers.Server):
    @property
    def environment(self):
        """Keeps a client that is given no endpoint or key from looking for real ones."""
        return {
            "AWS_ACCESS_KEY_ID": _DUMMY,
            "AWS_SECRET_ACCESS_KEY": _DUMMY,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def command(self):
        return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(self.port)]

    def answers(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


def conf(port):
    return {
        "broker_url": f"sqs://{_DUMMY}:{_DUMMY}@127.0.0.1:{port}",
        "broker_transport_options": {
            "region": _REGION,
            "is_secure": False,
            "wait_time_seconds": 1,
            "polling_interval": 0.05,
            "client-config": {"retries": {"total_max_attempts": 1}},  # or boto would sit out a short outage
        },
    }


@contextmanager
def queue_of(site):
    """Boto's client, and the URL of the site's default queue, which is created if need be."""
    with site.app.connection_for_write() as connection:
        site.app.amqp.queues[site.queue](connection.default_channel).declare()
        client = connection.default_channel.sqs()
        yield client, client.get_queue_url(QueueName=site.queue)["QueueUrl"]


def delayed(site):
    name = "ApproximateNumberOfMessagesDelayed"
    with queue_of(site) as (client, url):
        return int(client.get_queue_attributes(QueueUrl=url, AttributeNames=[name])["Attributes"][name])


class _Relay(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        action = self.headers.get("X-Amz-Target", "").rpartition(".")[2]
        if self.server.refuses(action):
            self.server.refused.append(action)
            status, body = 503, b'{"__type": "ServiceUnavailable", "message": "Try again later."}'
        else:
            # The Host header goes along, so the queue URLs that moto gives out lead here too.
            with closing(http.client.HTTPConnection("127.0.0.1", self.server.target)) as moto:
                moto.request("POST", self.path, asked, dict(self.headers))
                answer = moto.getresponse()
                status, body = answer.status, answer.read()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/x-amz-json-1.0")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def proxy(moto):
    """Answers 503 to each action for which its `refuses` is true, and lists those in `refused`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        server.target, server.refuses, server.refused = moto.port, lambda action: False, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
