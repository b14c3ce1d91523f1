"""The demo's app, which docker-compose.yml also runs. It takes its broker and database from the environment."""
# mypy: allow-untyped-decorators

from typing import Any

from celery import Celery

from vega_celery import Handle, Vega, current_context

app: "Celery[Any]" = Celery("shop", set_as_current=False, fixups=[])
vega = Vega(app)


def _work(total: int, what: str, seconds: float) -> None:
    """Pretends to work for `seconds`, reporting progress and stopping at a cancel."""
    ctx = current_context()
    for done in range(total):
        ctx.progress(done, total, what)
        ctx.signal.sleep(seconds / total)


@vega.task(name="fulfil")
def fulfil(order_id: int) -> Handle[Any]:
    branches = {"charge": charge.s(order_id), "stock": check_stock.s(order_id), "shipping": quote.s(order_id)}
    return vega.wait_all(branches, then=print_invoice.s())


@vega.task(name="charge")
def charge(order_id: int) -> int:
    _work(4, "checks", seconds=0.8)
    return 5900


@vega.task(name="check_stock")
def check_stock(order_id: int) -> int:
    _work(12, "items", seconds=1.6)
    return 12


@vega.task(name="quote")
def quote(order_id: int) -> int:
    _work(3, "carriers", seconds=1.2)
    return 450


@vega.task(name="print_invoice")
def print_invoice(parts: dict[str, int]) -> str:
    return f"{parts['stock']} items, ${(parts['charge'] + parts['shipping']) / 100:.2f}"


@vega.task(name="restock")
def restock() -> Handle[Any]:
    north = vega.wait_all.s([count.s("aisle 1"), count.s("aisle 2")])
    return vega.wait_all({"north": north, "south": count.s("yard")}, then=reorder.s())


@vega.task(name="count")
def count(place: str) -> int:
    _work(50, "bins", seconds=10)
    return 50


@vega.task(name="reorder")
def reorder(counts: dict[str, Any]) -> int:
    return int(sum(counts["north"]) + counts["south"])


@vega.workflow(name="pay_suppliers")
def pay_suppliers(suppliers: list[str], stalls_at: str | None = None) -> dict[str, int]:
    """Gives, for each supplier, the attempt that paid it."""
    ctx = current_context()
    return {name: ctx.step(_pay, name, name == stalls_at, name=f"pay {name}") for name in suppliers}


def _pay(supplier: str, stalls: bool) -> int:
    """With `stalls`, the first attempt waits here to be killed."""
    ctx = current_context()
    ctx.signal.sleep(0.15)
    if stalls and ctx.attempt == 1:
        ctx.progress(0, 1, f"paying {supplier}")
        ctx.signal.sleep(60)
    return ctx.attempt
