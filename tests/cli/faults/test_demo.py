"""`vega demo`, run from outside the checkout."""

import re
import signal
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest

from tests.support import PATIENCE, until
from tests.support.commands import VEGA, child, invoke, strict_json
from tests.support.servers import free_port


def are_gone(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(is_running, processes))


def test_the_demo_runs_the_order_cancels_a_running_tree_kills_a_workflow_and_serves_them(tmp_path):
    nowhere = f"127.0.0.1:{free_port()}"
    users_own = {"CELERY_BROKER_URL": f"redis://{nowhere}", "VEGA_DATABASE_URL": f"postgresql://{nowhere}/shop"}
    with child(*VEGA, "demo", "--keep", "kept", "--web", "--port", "0", cwd=tmp_path, **users_own) as demo:
        demo.says("1. An order")
        processes = demo.descendants()
        assert any({"celery", "worker"} <= set(process.cmdline()) for process in processes)
        demo.says("until Ctrl-C")
        until(lambda: are_gone(processes))
        processes = demo.descendants()
        browser = httpx.Client(trust_env=False, timeout=PATIENCE, follow_redirects=True)
        runs = partial(browser.get, re.search(r"http://\S+", demo.said())[0])
        assert "order 42" in runs().text
        until(lambda: "1 worker" in runs().text)  # on a busy machine, the demo's short lease may lapse
        browser.close()
        demo.process.send_signal(signal.SIGINT)
        order, running, cancelled, killed = re.split(r"2\. A restock|One cancel\(\)|3\. A workflow", demo.ends())
    until(lambda: are_gone(processes))
    assert order.count(" success ") == 5 and 'gave "12 items, $63.50"' in order
    assert running.count(" running ") == 3
    assert re.findall(r" cancelled .* (abort|parent)", cancelled) == ["abort"] + ["parent"] * 5
    assert re.findall(r"pay_suppliers +(\w+)", killed) == ["running", "success"]
    assert "The first worker paid mill and dairy. The second read that from the record, and paid farm and" in killed

    store = str(tmp_path / "kept" / "vega.sqlite3")
    roots = strict_json(invoke("--database", store, "ls", "--roots", "--json").stdout)
    assert [(it["name"], it["state"]) for it in roots] == [
        ("pay_suppliers", "success"),
        ("restock", "cancelled"),
        ("fulfil", "success"),
    ]
    invoke("--database", store, "check")


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 1), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_the_worker_stops_however_the_demo_ends(tmp_path, how, code):
    with child(*VEGA, "demo", terminal=True, cwd=tmp_path, TMPDIR=str(tmp_path)) as demo:
        demo.says("fulfil")
        processes = demo.descendants()
        demo.process.send_signal(how)
        assert "Traceback" not in demo.ends(code)
    assert len(processes) > 5
    until(lambda: are_gone(processes))
    assert how == signal.SIGKILL or list(tmp_path.glob("vega-*")) == []


def test_the_demo_writes_into_no_folder_that_is_in_use(tmp_path):
    (tmp_path / "vega.sqlite3").write_text("mine")
    with child(*VEGA, "demo", "--keep", tmp_path) as demo:
        assert demo.ends(1).endswith("is not empty: name a new folder\n")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
