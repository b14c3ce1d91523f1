"""A parcel in the worker's main process. What Celery would say of its message is said of its branches."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from billiard.einfo import ExceptionWithTraceback  # type: ignore[attr-defined]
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
from vega_celery.store import outbox, parcels, workers
from vega_celery.store.reads import task_reads
from vega_celery.store.unit_of_work import UnitOfWork
from vega_celery.store.workers import Held
from vega_celery.worker import main_process, requests
from vega_celery.worker.parcel.status import ParcelStatus

if TYPE_CHECKING:
    _Request: Any
else:
    from celery.worker.request import Request as _Request

logger = logging.getLogger("vega_celery")

HANDLING = "vega_handling"
"""A property that a worker's main process adds to a parcel's request, for its pool."""
_CHANGE_THE_RULES = ("revoke_by_stamped_headers", "rate_limit", "time_limit", "cancel_consumer")


class Handling(NamedTuple):
    """What only the main process knows."""

    unpacks: bool = False  # the worker does something for each message of this task, so each branch needs one
    sends_events: bool = False
    rules: float = 0.0  # as they stood when the message came

    @classmethod
    def of(cls, request: dict[str, Any]) -> "Handling":
        return cls(*request["properties"].get(HANDLING, ()))


class _Quiet(celery_private.QuietRequest, _Request):  # type: ignore[misc]
    """Takes the place of Celery's own methods, which would send signals that name the carrier."""

    def on_timeout(self, soft: bool, timeout: float) -> None:
        kind = "Soft" if soft else "Hard"
        logger.warning("%s time limit exceeded for a branch of %s in parcel %s", kind, self.argsrepr, self.id)
        if not soft:
            self._close()

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> None:
        if isinstance(_error_of(exc_info), Terminated):
            super().on_failure(exc_info, send_failed_event, return_ok)
        else:
            self._close()

    def _close(self) -> None:
        state.task_ready(self)
        self.acknowledge()


class _Unstored(_Request):  # type: ignore[misc]
    store_errors = False


class ParcelRequest(requests.TrackedRequest, _Quiet):
    _branch_ids: list[str] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        task = self.carried = self.app.tasks.get(self.header.carries) if self.header else None
        if task is None or not is_tracked(task):
            return
        # Each branch is timed by itself. The header has time to spare for a worker that times the whole message.
        self.time_limits = [
            _own_limit(sent) if sent else own
            for sent, own in zip(self.time_limits, (task.time_limit, task.soft_time_limit), strict=True)  # type: ignore[has-type]
        ]
        eventer = self.eventer
        sends_events = eventer and eventer.enabled and (not eventer.groups or "task" in eventer.groups)
        sends_events = bool(sends_events and task.send_events)
        handling = Handling(_needs_messages(task), sends_events, ParcelStatus(self.main.id).rules)
        self.request_dict["properties"][HANDLING] = tuple(handling)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if soft:
            super().on_timeout(soft, timeout)
            return
        self._find_branches()
        super().on_timeout(soft, timeout)
        self._tell(State.ERROR, lambda branch, _: branch.on_timeout(soft, timeout))

    def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> Any:
        def tell(branch: Any, error: BaseException) -> None:
            details = {"args": branch.args, "kwargs": branch.kwargs, "traceback": None, "einfo": None}
            signals.task_failure.send(sender=branch.task, task_id=branch.id, exception=error, **details)

        self._find_branches()
        super().on_failure(exc_info, send_failed_event, return_ok)
        self._tell(State.ERROR, tell)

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
        """Call before asking for the errand that ends them. Of several claims, that is left only the running one."""

        def find() -> None:
            database = self.main.runtime.database
            if waiting:
                self._branch_ids = parcels.branch_ids(database, self.id)
                return
            held = workers.held_by(database, self.main.id)
            claims = [it for it in held if it.epoch is not None and it.delivery == self.token]
            running = [it for it in claims if ParcelStatus(self.main.id, self.token).is_running(it.id)]
            self._branch_ids = [it.id for it in running or claims]
            if len(running) == 1 < len(claims):
                self.main.runtime.apply(lambda work: _spare_others(work, claims, running[0]), [claims[0].stripe])

        if self._branch_ids is None and self.carried is not None:
            self._branch_ids = []
            self.main.deferred_writes.later(find)

    def _tell(self, ended: State, tell: Callable[[Any, Any], object]) -> None:
        """For each branch that has ended so. The result backend and the events are left to its row's report."""

        def tell_each() -> None:
            runtime = self.main.runtime
            for row in task_reads.for_report(runtime.database, self._branch_ids or []):
                letter = outbox.message_of(runtime.database, row.id) if row.state == ended else None
                if letter is not None:
                    message = messages.for_row(runtime.app, runtime.database.id, letter, runtime.accept)
                    request = {**message.headers, "hostname": self.hostname, "delivery_info": self.delivery_info}
                    del request[HEADER]
                    error = row.error and codec.decode_error(row.error, runtime.accept)
                    try:
                        tell(as_celerys(self.carried, request, *message.body[:2], kind=_Unstored), error)
                    except Exception:  # an error of the app's own database must not pass for an outage
                        logger.exception("A hook of %s[%s] failed", row.name, row.id)

        if self._branch_ids is not None:
            self.main.deferred_writes.later(tell_each)


def as_celerys(
    task: Any, request: dict[str, Any], args: Any, kwargs: Any, eventer: Any = None, kind: Any = _Request
) -> Any:
    """The `Request` that a branch's own message would have made, once its task has begun."""
    message = SimpleNamespace(delivery_info=request.get("delivery_info"), properties=request.get("properties"))
    given = {"app": task.app, "task": task, "hostname": request.get("hostname"), "eventer": eventer}
    own = kind(message, headers=request, body=(args, kwargs, {}), decoded=True, **given)
    if not task.acks_late:
        own.acknowledge()
    return own


def _spare_others(work: UnitOfWork, claims: list[Held], running: Held) -> None:
    """Branches run in order. Those before the running one have lost their outcomes, and the rest never began."""
    rows = work.rows(claim.id for claim in claims)
    row = rows[running.id]
    later = [it for it in claims if (rows[it.id].branch or 0) > (row.branch or 0)]
    earlier = [it for it in claims if (rows[it.id].branch or 0) < (row.branch or 0)]
    recovery.end_claims(work, earlier, Ending(How.REQUEUES, by_body=False))
    route = parcels.Address(row.name, row.queue, row.priority, work.blob(row, "options"))
    recovery.give_back(work, cast(Any, later), route)


def _needs_messages(task: Any) -> bool:
    is_custom = requests.tracked(task.Request) is not requests.TrackedRequest or task.Strategy != Task.Strategy
    is_limited = task.rate_limit and not task.app.conf.worker_disable_rate_limits
    return bool(is_custom or is_limited or signals.task_received.receivers)


def _error_of(exc_info: Any) -> Any:
    error = exc_info.exception
    return error.exc if isinstance(error, ExceptionWithTraceback) else error


def _own_limit(of_parcel: float) -> float:
    limit = round(of_parcel - PARCEL_SECONDS, 6)
    return int(limit) if limit == int(limit) else limit


def hear_of_changes(consumer: Any) -> None:
    def heard(celerys: Any) -> Any:
        def command(panel: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return celerys(panel, *args, **kwargs)
            finally:
                if main := main_process.find(panel.app):
                    ParcelStatus(main.id).change_rules()

        command.is_vegas = True  # type: ignore[attr-defined]
        return command

    commands: Any = Panel.data
    for name in _CHANGE_THE_RULES:
        if not hasattr(commands[name], "is_vegas"):
            commands[name] = heard(commands[name])
    board = ParcelStatus(main_process.of(consumer.app).id)
    consumer.vega_on_signal = lambda **_: board.stop()  # the signal holds it weakly
    signals.worker_shutting_down.connect(consumer.vega_on_signal)
