"""A key that is made from a pydantic argument is the same however the call arrives."""

import celery
import pytest
from pydantic import BaseModel

from tests.adoption.variants import shared_site
from tests.support import PATIENCE, app, probe, reaches, task, until, vega
from tests.support.stock import echo

_shared_site = shared_site()


class Pallet(BaseModel):
    id: int
    site: str = "north"


def load(pallet: Pallet):
    probe.note("load", pallet.id)
    probe.hold("a")
    return pallet.id


KEYS = {
    "attribute": "{pallet.site}-{pallet.id}",
    "function": lambda pallet: f"{pallet.site}-{pallet.id}",
}
for kind, key in KEYS.items():
    task(load, name=f"load.{kind}", pydantic=True, key=key)
by_index = task(load, name="load.index", pydantic=True, key="north-{pallet[id]}")

CALLS = {
    "a model": lambda load: load.delay(Pallet(id=7)),
    "a dict": lambda load: load.delay({"id": 7}),
    "a dict that is coerced": lambda load: load.delay({"id": "07"}),
    "by keyword": lambda load: load.delay(pallet={"id": 7}),
    "send_task": lambda load: app.send_task(load.name, [{"id": 7}]),
    "a chain's step": lambda load: (echo.s({"id": 7}) | load.s()).delay(),
    "a link": lambda load: echo.apply_async([{"id": 7}], link=load.s()),
    "a map's item": lambda load: vega.map(load, [{"id": 7}]),
}


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("call", CALLS)
def test_a_call_waits_for_the_key(site, kind, call):
    if call == "a model" and celery.VERSION < (5, 7):
        pytest.skip("Celery sends models from 5.7 on")
    load, earlier = app.tasks[f"load.{kind}"], {it.id for it in vega.find(limit=None)}
    holder = load.apply_async([{"id": 7}], key="north-7")
    probe.noted("load")
    CALLS[call](load)
    (newcomer,) = until(lambda: [it for it in vega.find(name=load.name) if it.id not in {*earlier, holder.id}])
    handle = vega.handle(newcomer.id)
    waiting = reaches(handle, "parked:coordinator", "running")
    assert (waiting.state, waiting.key, probe.notes("load")) == ("parked:coordinator", "north-7", [7])
    probe.release("a")
    assert handle.get(PATIENCE) == 7


def test_a_key_that_indexes_the_dict_still_works(site):
    assert by_index.delay({"id": 7}).snapshot().key == "north-7"


@pytest.mark.parametrize("kind", KEYS)
def test_a_message_that_is_no_valid_model_fails_without_running(site, kind):
    result = app.send_task(f"load.{kind}", [{"id": "many"}])
    with pytest.raises(ValueError, match="valid integer"):
        echo.AsyncResult(result.id).get(PATIENCE)
    assert probe.notes("load") == []
