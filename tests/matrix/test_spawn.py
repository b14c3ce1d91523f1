"""Pool processes that are spawned, and so have only the app's settings and what they import."""

import re
import sys
from pathlib import Path

import pytest

from tests.matrix.conftest import CAN_SPAWN, together
from tests.matrix.shops import open_shop, starting_with
from tests.support.commands import VEGA, child
from tests.support.faults import WIDE

pytestmark = pytest.mark.skipif(not CAN_SPAWN, reason="this Celery does not support spawned pool processes")

AS_ON_MACOS = """
from billiard import context
context._default_context._default_context = context._concrete_contexts["spawn"]
"""
SET_UPS = [
    ("url", "postgres", "setting"),
    ("url", "sqlite", "default"),
    ("engine", "postgres", "setting"),
    ("tracked-by-name", "postgres", "setting"),
]
ONE_RUN = ["idle", "queued", "running", "success"]


@pytest.fixture(scope="module", params=[together(*it, value=it) for it in SET_UPS])
def shop(request, tmp_path_factory):
    style, store, spawned_by = request.param
    folder = tmp_path_factory.mktemp("shop")
    environment = {"SHOP_START_METHOD": "spawn"} if spawned_by == "setting" else starting_with(folder, AS_ON_MACOS)
    with open_shop(request, folder, style, store, **environment) as shop, shop.worker("--concurrency", "2") as worker:
        assert sum("spawn_main" in " ".join(it.cmdline()) for it in worker.children()) == 2
        yield shop
        shop.vega("check")
        assert not (folder / "vega.sqlite3").exists(), "a process fell back on the default store"


def test_a_task_is_claimed_and_runs_once(shop):
    assert shop.call("charge.delay(1)") == (5900, ONE_RUN)
    assert shop.runs() == ["charge 1"]


def test_a_message_with_no_row_is_tracked(shop):
    sent = "app.send_task('shop.check_stock', [2])"
    assert shop.call(f"(sent := {sent}).get(40) and vega.handle(sent.id)")[0] == 12
    assert shop.runs() == ["check_stock 2"]


def test_a_body_starts_a_join(shop):
    assert shop.call("fulfil.delay(3)")[0] == "12 items, 5900 cents"
    assert shop.runs() == ["charge 3", "check_stock 3", "fulfil 3", "print_invoice"]


def test_a_body_starts_a_wide_map(shop):
    assert shop.call(f"double_all.delay({2 * WIDE})")[0] == list(range(0, 4 * WIDE, 2))


def test_a_body_replaces_itself(shop):
    assert shop.call("reorder.delay(4)")[0] == 24
    assert shop.runs() == ["check_stock 4", "reorder 4"]


def test_a_task_outlives_its_process(shop):
    assert shop.call("crash_once.delay()")[0] == "recovered"
    assert shop.runs() == ["attempt 1", "attempt 2"]


def test_the_demo_runs_where_spawn_is_the_default(tmp_path):
    with child(*VEGA, "demo", cwd=tmp_path, **starting_with(tmp_path, AS_ON_MACOS)) as demo:
        order, running, cancelled = re.split(r"2\. A restock|One cancel\(\)", demo.ends())
    assert order.count(" success ") == 5 and 'gave "12 items, $63.50"' in order
    assert running.count(" running ") == 3
    assert re.findall(r" cancelled .* (abort|parent)", cancelled) == ["abort"] + ["parent"] * 5


def test_a_walk_through_runs_where_spawn_is_the_default(tmp_path):
    script = Path(__file__).parents[2] / "joins" / "order.py"
    with child(sys.executable, script, cwd=tmp_path, **starting_with(tmp_path, AS_ON_MACOS)) as walk_through:
        printed = walk_through.ends()
    assert printed.startswith("Invoice, from a worker with one process: 12 items, $63.50\n")
    assert printed.count(" success ") == 5
