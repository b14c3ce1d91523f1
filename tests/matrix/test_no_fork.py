"""A Python that cannot fork, as on Windows."""

import json

import pytest

from tests.matrix.shops import open_shop, starting_with

AS_ON_WINDOWS = """
import os
del os.fork, os.forkpty, os.register_at_fork
"""


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path):
    with open_shop(request, tmp_path, "url", request.param, **starting_with(tmp_path, AS_ON_WINDOWS)) as shop:
        assert shop.python("import os; print(hasattr(os, 'register_at_fork'))") == "False\n"
        yield shop


def test_a_caller_starts_a_task_and_the_vega_command_cancels_it(shop):
    shop.python("import shop; shop.charge.apply_async([1], task_id='order-1')")
    assert [(it["id"], it["state"]) for it in json.loads(shop.vega("ls", "--json"))] == [("order-1", "queued")]
    shop.vega("cancel", "order-1")
    assert shop.python("import shop; print(shop.vega.handle('order-1').snapshot().state)") == "cancelled\n"


@pytest.mark.parametrize("pool", ["solo", "threads"])
def test_a_worker_runs_a_join(shop, pool):
    with shop.worker("--pool", pool):
        assert shop.call("fulfil.delay(2)")[0] == "12 items, 5900 cents"
        assert shop.runs() == ["charge 2", "check_stock 2", "fulfil 2", "print_invoice"]
        shop.vega("check")


def test_the_sqlite_broker_and_the_test_fixtures_can_be_imported(shop):
    shop.python("import vega_celery.pytest_plugin, vega_celery.sqlite_broker, vega_celery.testing")
