"""`vega.promise`: the handle of a value that comes from outside."""

from __future__ import annotations

import logging
from typing import Any

from kombu.exceptions import EncodeError

from vega_celery.calls import drafting, starter, transaction
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle import promises as promise_rows
from vega_celery.runtime import ambient, checks, codec, time_limits
from vega_celery.runtime.ambient import OpenTransaction
from vega_celery.runtime.core import Runtime
from vega_celery.settle import promises
from vega_celery.settle.starting import Origin
from vega_celery.store.database import stripe_of
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork

logger = logging.getLogger("vega_celery")


class Promise(Handle[Any]):
    """The first `resolve` or `reject` decides it. One that was pruned is undecided again, so a wait for it goes on."""

    __module__ = "vega_celery"

    _name: str | None = None
    supports_native_join = False  # the result backend never hears of it

    def resolve(self, value: Any = None) -> bool | None:
        """True if this call decided it, False if it had been decided. None inside `vega.transaction`."""
        runtime = self._runtime
        what = f"the value of promise {self._name or self.id!r}"
        try:
            stored = codec.encode(value, self.app.conf.task_serializer)
        except EncodeError as error:
            raise EncodeError(f"{what} cannot be serialised: {error}") from None
        return self._decide("resolve", drafting.within_limit(runtime, what, stored), None)

    def reject(self, exception: Exception) -> bool | None:
        """Makes it fail with the exception. Returns as `resolve` does."""
        if not isinstance(exception, Exception):
            raise TypeError(f"reject takes an exception, such as ValueError('why'), not {checks.brief(exception)}")
        return self._decide("reject", None, codec.encode_error(exception, self.app.conf.task_serializer))

    def _decide(self, what: str, value: bytes | None, error: bytes | None) -> bool | None:
        runtime = self._runtime
        decision = promise_rows.decision(self.id, self._name, value, error)
        if ambient.recorder(runtime) is None and (writes := _open_transaction(runtime)):
            writes.stage(decision, Origin())
            return None
        has_decided = starter.write_as_caller(
            runtime, lambda: self._change(what, lambda work: promises.decide(work, decision))
        )
        runtime.mode.after_call(self.id)
        return has_decided

    def _note_receipt(self) -> None:
        def receive(work: UnitOfWork) -> None:
            if row := work.find(self.id):
                promises.receive(row)

        try:
            if (found := task_reads.standing(self._runtime.database, self.id)) and not found.is_received:
                self._runtime.apply(receive, [stripe_of(self.id)])
        except Exception as error:
            time_limits.reraise(error)
            logger.warning("Promise %s will not be pruned, since its receipt cannot be stored: %r", self.id, error)

    def _from_backend(self) -> dict[str, Any]:
        return {}


def named(runtime: Runtime, name: str) -> Promise:
    """The promise of that name, whose row is written if it has none."""
    promise = Promise(promise_rows.id_of(checks.identifier("the name of a promise", name)), app=runtime.app)
    promise._name = name
    if workflow := ambient.recorder(runtime):
        workflow.note_promise(name)
    else:
        starter.write_as_caller(runtime, lambda: _write(runtime, promise.id, name))
    return promise


def _write(runtime: Runtime, promise_id: str, name: str) -> None:
    database = runtime.database
    if task_reads.standing(database, promise_id) is not None:
        return
    # The caller may hold SQLite's only lock. On PostgreSQL, a row that it had yet to commit would hold up the waiters.
    writes = None if database.is_postgres or database.is_temporary else _open_transaction(runtime)
    if writes is not None:
        writes.stage(promise_rows.draft(promise_id, name), Origin())
    else:
        runtime.apply(lambda work: promises.ensure(work, promise_id, name), [stripe_of(promise_id)])


def _open_transaction(runtime: Runtime) -> OpenTransaction | None:
    return ambient.transaction() or transaction.implied(runtime)
