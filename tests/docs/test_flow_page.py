"""The examples of docs/flow.md, run as written."""

from celery import Celery

from tests.docs.test_lifecycle_docs import blocks
from vega_celery import Vega


def run(*examples):
    names = {"vega": Vega(Celery("page", broker="memory://", set_as_current=False)), "__name__": "page"}
    exec("".join(examples), names)
    return names


def test_the_small_import_waits_for_none_of_the_large_one(vega_runtime):
    # A minute for a second, so that the time which the test itself takes lets nothing through.
    page = run(blocks("flow.md", "python")[0].replace("10/s", "10/m"))
    assert vega_runtime.drain() == 10 + 1
    assert page["small"].get() == ["b@bolt.example is in bolt-us"]
    assert [vega_runtime.advance(60), vega_runtime.advance(60)] == [10, 5]
    assert len(page["large"].get()) == 25


def test_the_pages_inherit_their_tenants_key_and_the_paused_task_runs_in_the_end(vega_runtime):
    page = run(*blocks("flow.md", "python")[1:])
    vega_runtime.drain()
    assert page["site"].get() == ["HOME", "ABOUT"]
    assert {node.snapshot.fair_key for node in page["site"].tree().walk()} == {"acme"}
    assert page["waiting"].get() == "NEWS"
