"""Celery's `Request` for a parcel, in the worker's main process.

The signals and hooks that Celery would fire for the parcel's message are fired for its branches.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from celery import Task, signals
from celery.app.task import Context
from celery.exceptions import Terminated
from celery.worker import state
from celery.worker.control import Panel

from vega_celery.lifecycle.states import State
from vega_celery.runtime import celery_private, codec
from vega_celery.runtime.broker import messages
from vega_celery.runtime.broker.messages import HEADER, PARCEL_SECONDS
from vega_celery.runtime.tracked import is_tracked
from vega_celery.settle import recovery
from vega_celery.settle.attempts import Ending, How
from vega_celery.store import outbox, parcels
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.store.workers import Held
from vega_celery.worker import deferred_writes, main_process, requests
from vega_celery.worker.parcel.status import ParcelStatus, reserve_slot
from vega_celery.worker.shared_memory import RUNNING_BRANCHES

if TYPE_CHECKING:
    from billiard.einfo import ExceptionInfo
    from celery.worker.consumer import Consumer
    from celery.worker.request import Request

    from vega_celery.worker.parcel.events import Events

    _Request: Any
else:
    from celery.worker.request import Request as _Request

logger = logging.getLogger("vega_celery")

HANDLING = "vega_handling"
"""The request property in which a worker's main process tells its pool the `Handling` of a parcel."""

# The control commands after which a running turn must end.
_CHANGE_THE_RULES = ("revoke_by_stamped_headers", "rate_limit", "time_limit", "cancel_consumer")


class Handling(NamedTuple):
    """What a pool process needs in order to run a parcel, and only the main process knows."""

    unpacks: bool = False  # the worker does something for each message of this task, so each branch needs a message
    rules: float = 0.0  # `ParcelStatus.rules` when the message arrived
    slot: int = RUNNING_BRANCHES.start  # for `ParcelStatus.show_running`

    @classmethod
    def of(cls, request: dict[str, Any]) -> Handling:
        return cls(*request["properties"].get(HANDLING, ()))


class _WithoutSignals(celery_private.UnannouncedRequest, _Request):  # type: ignore[misc]
    """Takes the place of Celery's own methods, which would send signals that name the carrier."""

    def on_timeout(self, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        logger.warning("%s time limit exceeded for a branch of %s in parcel %s", kind, self.argsrepr, self.id)
        if not soft:
            self._close()

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if isinstance(requests.error_of(exc_info), Terminated):
            super().on_failure(exc_info, send_failed_event, return_ok)
        else:
            self._close()

    def _close(self) -> None:
        state.task_ready(self)
        self.acknowledge()


class _WithoutBackend(_Request):  # type: ignore[misc]
    """A branch's request that stores no error in the result backend, since the row's report does that."""

    store_errors = False


class ParcelRequest(requests.TrackedRequest, _WithoutSignals):
    _branch_ids: list[str] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        task = self.carried = self.app.tasks.get(self.header.carries) if self.header else None
        if task is None or not is_tracked(task):
            return
        # Each branch is timed by itself, so the extra time in the parcel's limits is taken off. That extra time is for
        # a worker that times the whole message.
        defaults = (task.time_limit, task.soft_time_limit)
        self.time_limits = [
            _branch_limit(sent) if sent else default
            for sent, default in zip(self.time_limits, defaults, strict=True)  # type: ignore[has-type]
        ]
        slot = reserve_slot(self)
        self._status = ParcelStatus(self.main.id, slot)
        handling = Handling(unpacks=_needs_messages(task), rules=self._status.rules, slot=slot)
        self.request_dict["properties"][HANDLING] = tuple(handling)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
            return
        self._find_branches()
        super().on_timeout(soft, timeout)
        self._tell(State.ERROR, lambda branch, _: branch.on_timeout(soft, timeout))

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        self._find_branches()
        super().on_failure(exc_info, send_failed_event, return_ok)
        self._tell(State.ERROR, deferred_writes.signal_failure)

    def before_revoked(self, terminated: bool) -> None:
        if terminated or signals.task_revoked.has_listeners(self.carried):
            self._find_branches(waiting=not terminated)
        super().before_revoked(terminated)

    def on_revoked(self, **how: Any) -> None:
        self._close()
        self._tell(
            State.CANCELLED,
            lambda branch, _: signals.task_revoked.send(branch.task, request=Context(branch.request_dict), **how),
        )

    def _find_branches(self, waiting: bool = False) -> None:
        """Queues a look-up of the branches that the parcel's end affects. Call before queuing the write that ends them.

        With `waiting`, those are the branches still in the parcel. Otherwise they are the claimed branches. If one of
        several claims is known to be running, the other claims are released, so the write ends only the running branch.
        """

        def find() -> None:
            if waiting:
                self._branch_ids = parcels.branch_ids(self.main.runtime.database, self.id)
                return
            claims = self.main.deferred_writes.claims_of(self)
            running = [claim for claim in claims if self._status.is_running(claim.id)]
            self._branch_ids = [claim.id for claim in running or claims]
            if len(running) == 1 and len(claims) > 1:
                self.main.runtime.apply(lambda work: _release_others(work, claims, running[0]), [claims[0].stripe])

        if self._branch_ids is None and is_tracked(self.carried):
            self._branch_ids = []
            self.main.deferred_writes.later(find)

    def _tell(self, ended: State, tell: Callable[[Request, Any], object]) -> None:
        """Queues a call of `tell(request, error)` for each branch that was found, and whose state is `ended`.

        The result backend and the events are left to the report of the branch's row.
        """

        def tell_each() -> None:
            runtime = self.main.runtime
            for row in task_reads.for_report(runtime.database, self._branch_ids or []):
                stored = outbox.message_of(runtime.database, row.id) if row.state == ended else None
                if stored is not None:
                    message = messages.for_row(runtime.app, runtime.database.id, stored, runtime.accept)
                    request = {**message.headers, "hostname": self.hostname, "delivery_info": self.delivery_info}
                    del request[HEADER]
                    error = codec.decode_error(row.error, runtime.accept) if row.error else row.error
                    try:
                        args, kwargs = message.body[:2]
                        branch = as_celery_request(self.carried, request, args, kwargs, request_class=_WithoutBackend)  # type: ignore[arg-type]
                        tell(branch, error)
                    except Exception:  # an error of the app's own database must not pass for an outage
                        logger.exception("A hook of %s[%s] failed", row.name, row.id)

        if self._branch_ids is not None:
            self.main.deferred_writes.later(tell_each)


def as_celery_request(
    task: Task[Any, Any],
    request: dict[str, Any],
    args: Any,
    kwargs: Any,
    eventer: Events | None = None,
    request_class: type[Request] = _Request,
) -> Request:
    """The `Request` that a branch's own message would have made, once its task has begun."""
    message = SimpleNamespace(delivery_info=request.get("delivery_info"), properties=request.get("properties"))
    branch = request_class(
        message,
        headers=request,
        body=(args, kwargs, {}),
        decoded=True,
        app=task.app,
        task=task,
        hostname=request.get("hostname"),
        eventer=eventer,
    )
    if not task.acks_late:
        branch.acknowledge()
    return branch


def _release_others(work: UnitOfWork, claims: list[Held], running: Held) -> None:
    """Releases every claim but `running`.

    Branches run in order. So earlier branches have lost their outcomes and are queued again, and later branches never
    began and are given back.
    """
    rows = work.rows(claim.id for claim in claims)
    row = rows[running.id]
    later = [claim for claim in claims if (rows[claim.id].branch or 0) > (row.branch or 0)]
    earlier = [claim for claim in claims if (rows[claim.id].branch or 0) < (row.branch or 0)]
    recovery.end_claims(work, earlier, Ending(How.REQUEUES, by_body=False))
    route = parcels.Address(row.name, row.queue, row.priority, work.blob(row, "options"))
    recovery.give_back(work, cast(Any, later), route)


def _needs_messages(task: Task[Any, Any]) -> bool:
    """Whether the worker acts on each message of this task, so that every branch needs a message of its own."""
    is_custom = (
        requests.tracked_request_class(task.Request) is not requests.TrackedRequest or task.Strategy != Task.Strategy
    )
    is_limited = task.rate_limit and not task.app.conf.worker_disable_rate_limits
    return bool(is_custom or is_limited or signals.task_received.receivers)


def _branch_limit(of_parcel: float) -> float:
    """A branch's time limit, from its parcel's. A whole number of seconds is returned as an int."""
    limit = round(of_parcel - PARCEL_SECONDS, 6)
    return int(limit) if limit == int(limit) else limit


def hear_of_changes(consumer: Consumer) -> None:
    """Lets running turns see a control command that changes the rules, and the start of a shutdown."""

    def changing_rules(original: Any) -> Any:
        def command(panel: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(panel, *args, **kwargs)
            finally:
                if main := main_process.find(panel.app):
                    ParcelStatus(main.id).change_rules()

        command.is_vegas = True  # type: ignore[attr-defined]
        return command

    commands: Any = Panel.data
    for name in _CHANGE_THE_RULES:
        if not hasattr(commands[name], "is_vegas"):
            commands[name] = changing_rules(commands[name])
    status = ParcelStatus(main_process.of(consumer.app).id)

    def on_signal(**_: Any) -> None:
        status.stop()

    # The signal holds its receivers weakly, so the consumer keeps this receiver alive.
    consumer.vega_on_signal = on_signal  # type: ignore[attr-defined]
    signals.worker_shutting_down.connect(on_signal)
