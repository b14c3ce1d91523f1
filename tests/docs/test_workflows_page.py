"""The examples of docs/workflows.md, run as written, and what the page says of its order."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery

from tests.docs.test_lifecycle_docs import blocks
from vega_celery import Vega

DAY, HOUR = timedelta(days=1), timedelta(hours=1)


class System:
    """Stands for the reader's own code. It notes each call, which fails if it is in `broken`."""

    def __init__(self, calls, broken):
        self._calls, self._broken = calls, broken

    def __getattr__(self, name):
        def call(*args, **kwargs):
            self._calls.append((name, *args, *kwargs.values()))
            if name in self._broken:
                raise TimeoutError(name)
            return name

        call.__qualname__ = name
        return call


@pytest.fixture
def page(vega_runtime):
    calls, broken = [], set()
    app = Celery("page", broker="memory://", set_as_current=False)
    names = dict.fromkeys(["stock", "payments", "mail", "carrier"], System(calls, broken))
    names |= {"vega": Vega(app), "__name__": "page"}
    exec("".join(blocks("workflows.md", "python")), names)
    return SimpleNamespace(calls=calls, broken=broken, **{name: it for name, it in names.items() if name[0] != "_"})


def made(page):
    return [name for name, *_ in page.calls]


def test_the_order_ships_once_however_often_it_is_started(page, vega_runtime):
    assert page.order.apply_async([42], task_id="order-42").id == page.handle.id
    vega_runtime.advance(HOUR + timedelta(minutes=1))
    assert (page.handle.get(), made(page)) == ("ship", ["reserve", "charge", "ship"])
    page.vega.promise("packed-43").resolve()
    vega_runtime.drain()
    assert page.parcel.get() == "ship"


@pytest.mark.parametrize("broken", ["charge", "ship"])
def test_a_charge_is_refunded_under_its_key_even_if_its_reply_was_lost(page, vega_runtime, broken):
    page.broken.add(broken)
    vega_runtime.advance(2 * HOUR)
    key = page.calls[1][2]
    assert page.calls[-2:] == [("refund_or_void", key), ("release", "reserve")]

    page.broken.clear()
    page.calls.clear()
    resumed = page.handle.resume()
    vega_runtime.advance(2 * HOUR)
    assert (resumed.get(), made(page)) == ("ship", ["reserve", "charge", "ship"])
    assert page.calls[1][2] != key


def test_the_pages_own_test_and_its_other_workflows(page, vega_runtime):
    page.handle.cancel()
    page.test_an_order_that_is_never_confirmed(vega_runtime)
    assert made(page) == ["reserve", "remind", "release"]

    page.calls.clear()
    handles = [page.welcome.delay(1), page.approve.delay(1), page.subscription.delay(1)]
    page.vega.promise("approved-1").resolve("yes")
    vega_runtime.advance(361 * DAY)
    assert [handle.get() for handle in handles] == [None, "yes", None]
    assert sorted(made(page)) == ["ask_for_approval", "check_address", *["send_invoice"] * 13, "welcome"]
