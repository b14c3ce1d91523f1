"""The private names of Celery's that the product leans on."""

import re
from pathlib import Path

import pytest
from celery.worker.request import Request

import vega_celery
from tests.support.waits import until


def without_a_private_name():
    del Request._announce_cancelled


@pytest.mark.parametrize("bare", ["sqlite"], indirect=True)
def test_a_worker_stops_and_says_which_is_missing(bare):
    worker = bare.start_worker(prelude=without_a_private_name, wait=False)
    until(lambda: worker.container.status == "exited")
    assert "lacks celery.worker.request.Request._announce_cancelled" in worker.logs()


def test_no_other_module_uses_one():
    private = re.compile(
        r"\b(_tasks|_cache|_context|_type|_chain|_already_\w+|_announce_\w+|_get_task_meta|_get_exec_options"
        r"|_apply_async|__trace__|__header__|task_join_will_block)\b"
    )
    files = Path(vega_celery.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["celery_private.py"]
