"""What `vega.transaction` gives: the plain block for `with`, and the asynchronous one for `async with`."""

from contextlib import ContextDecorator
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from vega_celery.calls import async_transaction, transaction
from vega_celery.runtime.core import Runtime


class TransactionBlock(ContextDecorator):
    def __init__(self, runtime: Runtime, target: Any) -> None:
        self._runtime = runtime
        self._target = target

    def _recreate_cm(self) -> "TransactionBlock":
        return TransactionBlock(self._runtime, self._target)

    def __enter__(self) -> None:
        if isinstance(self._target, AsyncSession | AsyncConnection | async_scoped_session):
            raise TypeError(f"write `async with vega.transaction(...)` for this {type(self._target).__name__}")
        self._plain = transaction.transaction(self._runtime, self._target)
        self._plain.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._plain.__exit__(*error)

    async def __aenter__(self) -> None:
        self._awaited = async_transaction.transaction(self._runtime, self._target)
        await self._awaited.__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        await self._awaited.__aexit__(*error)
