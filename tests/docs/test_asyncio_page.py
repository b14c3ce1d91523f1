"""The FastAPI app of docs/asyncio.md, run as written, with uvicorn and a worker."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.docs.test_lifecycle_docs import blocks
from tests.support import PATIENCE, until
from tests.support.postgres import changed
from tests.support.servers import free_port


@pytest.fixture
def client(own_servers, tmp_path):
    (tmp_path / "shop.py").write_text(blocks("asyncio.md", "python")[0])
    port = free_port()
    env = {"DATABASE": changed(own_servers.url, drivername="postgresql+psycopg"), "BROKER": own_servers.redis.url}

    def start(*command):
        process = subprocess.Popen(
            [sys.executable, "-m", *command], cwd=tmp_path, env=os.environ | env, start_new_session=True
        )
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)

    def is_up():
        with suppress(httpx.ConnectError):
            return client.get("/tasks/unknown").status_code == 404

    with ExitStack() as stack, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as client:
        start("uvicorn", "shop:api", "--port", str(port))
        client.start_worker = lambda: start("celery", "-A", "shop", "worker", "--concurrency", "1")
        until(is_up, "uvicorn")
        yield client


def test_an_order_starts_with_its_commit_and_streams_its_progress(own_servers, client):
    assert client.post("/orders", json=[]).status_code == 422
    placed = client.post("/orders", json=["tea", "jam", "cake"]).json()
    assert own_servers.sql("SELECT id FROM orders") == [(placed["order"],)]
    assert own_servers.sql("SELECT id FROM vega_tasks") == [(placed["task"],)]
    with client.stream("GET", f"/tasks/{placed['task']}") as response:
        events = (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)
        assert next(events)[0] in ("idle", "queued")
        client.start_worker()
        *earlier, last = events
    assert any(state == "running" and str(message).startswith("packing") for state, message, _ in earlier)
    assert last == ["success", "packing cake", f"order {placed['order']} is packed"]
