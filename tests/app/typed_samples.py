"""Checked by mypy, never run. It reports an `assert_type` that is wrong, and an `ignore` that is not needed."""

from datetime import datetime, timedelta
from typing import Any

from celery import Celery
from typing_extensions import assert_type

from vega_celery import Handle, Snapshot, Vega, current_context, shared_task, shared_workflow

vega = Vega(Celery("samples"))


@vega.task
def plain(order: int, *, note: str = "") -> str:
    return note * order


@vega.task(max_retries=3, key="order-{order}")
def with_options(order: int) -> list[int]:
    return [order]


@vega.task(bind=True)
def bound(self: Any, order: int) -> float:
    return order / 2


@vega.task
async def awaited(order: int) -> bytes:
    return bytes(order)


@vega.task
def forwards(order: int) -> Handle[str]:
    return plain.delay(order)


@vega.task(bind=True)
async def awaits_and_forwards(self: Any, order: int) -> Handle[str]:
    return plain.delay(order)


@vega.task
def anything(order: int) -> Any:
    return order


@shared_task
def shared(order: int) -> None:
    pass


@shared_task(bind=True, acks_late=True)
def shared_and_bound(self: Any, order: int) -> bool:
    return bool(order)


async def results() -> None:
    assert_type(plain.delay(1, note="a"), Handle[str])
    assert_type(plain.apply_async((1,), countdown=3), Handle[str])
    assert_type(plain.delay(1).get(), str)
    assert_type(await plain.delay(1), str)
    assert_type(plain.delay(1).resume(), Handle[str])
    assert_type(with_options.delay(1), Handle[list[int]])
    assert_type(bound.delay(1), Handle[float])
    assert_type(awaited.delay(1), Handle[bytes])
    assert_type(forwards.delay(1), Handle[str])
    assert_type(awaits_and_forwards.delay(1), Handle[str])
    assert_type(shared.delay(1), Handle[None])
    assert_type(shared_and_bound.delay(1), Handle[bool])
    assert_type(vega.wait_all([plain.s(1)], then=shared.si(1)), Handle[Any])


def label(number: int) -> str:
    return str(number)


async def fetch(number: int) -> bytes:
    return b""


@vega.workflow
def order(number: int) -> str:
    ctx = current_context()
    ctx.sleep(1)
    assert_type(ctx.now(), datetime)
    assert_type(plain.delay(1).get(timeout=timedelta(days=1)), str)
    assert_type(vega.promise("paid").resolve(1), bool | None)
    return assert_type(ctx.step(label, number, name="label", undo=plain.s()), str)


@shared_workflow(max_retries=1)
async def async_order(number: int) -> bytes:
    ctx = current_context()
    await ctx.sleep(1)
    assert_type(await ctx.astep(label, number), str)
    assert_type(await ctx.astep(fetch, number), bytes)
    return assert_type(await ctx.step(fetch, number), bytes)


def workflows() -> None:
    assert_type(order.delay(1), Handle[str])
    assert_type(async_order.delay(1).get(), bytes)
    order.delay("1")  # type: ignore[arg-type]


async def plain_calls() -> None:
    assert_type(plain(1), str)
    assert_type(await awaited(1), bytes)
    assert_type(forwards(1), Handle[str])


def mistakes() -> None:
    plain.delay("1")  # type: ignore[arg-type]
    plain.delay()  # type: ignore[call-arg]
    plain.delay(1, nope=2)  # type: ignore[call-arg]
    with_options.delay("1")  # type: ignore[arg-type]
    bound.delay(1, 2)  # type: ignore[call-arg]
    awaited.delay("1")  # type: ignore[arg-type]
    forwards.delay("1")  # type: ignore[arg-type]
    anything.delay("1")  # type: ignore[arg-type]
    shared.delay("1")  # type: ignore[arg-type]
    shared_and_bound.delay("1")  # type: ignore[arg-type]


async def from_a_coroutine(session: Any) -> None:
    async with vega.transaction(session):
        handle = await plain.adelay(1, note="x")
    await plain.adelay("one")  # type: ignore[arg-type]
    assert_type(await plain.aapply_async([1], countdown=1), Handle[str])
    assert_type(await handle, str)
    async for snapshot in handle.watch():
        assert_type(snapshot, Snapshot)
