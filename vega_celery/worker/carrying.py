"""Runs a parcel: branches that travel in one message, or the backup of a slow one."""

import logging
import threading
import time
from collections import OrderedDict, deque
from typing import TYPE_CHECKING, Any

from celery import Task
from celery.app.trace import trace_ok_t
from celery.exceptions import NotRegistered

from vega_celery.lifecycle import values
from vega_celery.runtime import background, celery_private, codec, messages
from vega_celery.runtime.core import Runtime, runtime_of
from vega_celery.runtime.drafting import is_tracked
from vega_celery.runtime.messages import PARCEL_SECONDS, Stamp
from vega_celery.runtime.persisting import persist
from vega_celery.settle import attempts, cancelling, recovery
from vega_celery.settle.attempts import Ending, How, Settled
from vega_celery.settle.work import Work
from vega_celery.signals.signal import Watch
from vega_celery.store import fast, outbox, parcels
from vega_celery.store.claims import Claim, Claimant
from vega_celery.store.step import Effects
from vega_celery.worker import claiming, running

if TYPE_CHECKING:
    _Task: Any
else:
    _Task = Task

logger = logging.getLogger("vega_celery")

_AIMED_SECONDS = 0.05
_GROWTH, _LARGEST = 8, 1000
_sizes: OrderedDict[str, int] = OrderedDict()  # by join: how many of its branches this process claims at once


class Carrier(celery_private.Traced, _Task):  # type: ignore[misc]
    """It is not traced, so hooks and signals see each branch and never the message that brought it."""

    def around_tracer(self, _: Any) -> Any:
        def trace(task_id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
            try:
                self.run(request)
            except Exception:
                logger.exception("Parcel %s was cut short, and its branches are left to upkeep", task_id)
            return trace_ok_t(None, None, 0.0, None)

        return trace


def carry(carrier: Any, request: dict[str, Any]) -> None:
    """The body of the task `vega.carry`."""
    runtime = runtime_of(carrier.app)
    stamp, by = Stamp.of(request), claiming.claimant_of(request)
    if stamp is None or by is None or not claiming.is_ours(runtime, stamp, request["id"]):
        return
    task = runtime.app.tasks.get(stamp.carries)
    if not is_tracked(task):
        error = values.stored_error(NotRegistered, stamp.carries)
        persist(lambda: runtime.apply(lambda work: cancelling.drop_parcel(work, request["id"], error), [stamp.stripe]))
        return
    batch = Batch(runtime, task, request, Watch(runtime.database, by.token))
    if stamp.join:
        batch.run_branches(stamp, by)
    else:
        batch.run_backup(stamp, by)


class Batch:
    """Successes are written together. Whatever a slow branch holds up is written, or given back, beside it."""

    def __init__(self, runtime: Runtime, task: Any, request: dict[str, Any], watch: Watch) -> None:
        self._runtime, self._task, self._request, self._watch = runtime, task, request, watch
        self._unstarted: deque[tuple[Claim, Any]] = deque()
        self._successes: deque[tuple[Claim, Ending]] = deque()
        self._flushing = threading.Lock()
        self._route: Any = None
        self._loaded: tuple[bytes | None, dict[str, Any]] | None = None

    def run_branches(self, stamp: Stamp, by: Claimant) -> None:
        runtime, size = self._runtime, _sizes.pop(stamp.join, 1)
        claimed, rest = persist(lambda: parcels.claim(runtime.database, self._request["id"], stamp.stripe, size, by))
        runtime.follow_up(Effects(parcels=rest))
        if not claimed:
            return
        self._watch.claims = [claim for claim, _ in claimed]
        self._unstarted.extend(claimed)
        self._route = parcels.Address(stamp.carries, stamp.queue, stamp.priority or None, claimed[0][1].options)
        began, ran = time.monotonic(), 0
        if len(claimed) > 1:
            background.call_later(PARCEL_SECONDS, self._flush)
        try:
            while (not ran or time.monotonic() - began < PARCEL_SECONDS) and (branch := _take(self._unstarted)):
                self._run(branch[0], branch[1], together=len(claimed) > 1)
                ran += 1
            each = (time.monotonic() - began) / max(ran, 1)
        except Exception:
            self._flush()
            raise
        self._flush()
        _sizes[stamp.join] = max(1, min(_LARGEST, size * _GROWTH, int(_AIMED_SECONDS / max(each, 1e-6))))
        while len(_sizes) > 256:
            _sizes.popitem(last=False)

    def run_backup(self, stamp: Stamp, by: Claimant) -> None:
        runtime, parcel_id = self._runtime, self._request["id"]
        claim = persist(lambda: runtime.apply(lambda work: attempts.claim_backup(work, parcel_id, by), [stamp.stripe]))
        letter = claim and persist(lambda: outbox.letter(runtime.database, claim.id))
        if claim and letter and letter.payload is not None:
            self._watch.claims = [claim]
            canvas = messages.load_canvas(claim.id, letter.canvas, runtime.accept)
            self._run(claim, letter, False, callbacks=canvas.get("link"), errbacks=canvas.get("link_error"))

    def _run(self, claim: Claim, row: Any, together: bool, **links: Any) -> None:
        runtime = self._runtime
        if self._watch.reason(claim.id) is not None:
            running.commit(runtime, claim, Ending(How.HALTED))
            return
        try:
            args, kwargs = codec.decode(row.payload, runtime.accept)
        except Exception as error:
            running.commit(runtime, claim, Ending(How.RAISED, codec.encode_error(error, "json")))
            return
        run = _Rider(runtime, self._task, claim, self._watch)
        run.successes = self._successes if together else None
        request = {**self._request_for(claim, row.options), "id": claim.id, "correlation_id": claim.id, **links}
        run.trace(self._task.tracer.unclaimed, args, kwargs, request)

    def _request_for(self, claim: Claim, options: bytes | None) -> dict[str, Any]:
        """The request that the branch would have had from a message of its own, but for its id."""
        if self._loaded is None or self._loaded[0] != options:
            own = {"task": self._task.name, "parent_id": claim.parent_id, "root_id": claim.root_id}
            message = messages.load(self._runtime.app, options, **own)
            request = {"argsrepr": "(...)", "kwargsrepr": "{...}", **message.headers, "is_eager": False}
            request |= {name: self._request.get(name) for name in ("hostname", "delivery_info", "reply_to")}
            request["properties"] = {messages.SERIALIZER: message.options.get("serializer")}
            self._loaded = options, request
        return {**self._loaded[1], "retries": claim.retries}

    def _flush(self) -> None:
        runtime = self._runtime
        with self._flushing:
            unstarted = [claim for claim, _ in iter(lambda: _take(self._unstarted), None)]
            successes = list(iter(lambda: _take(self._successes), None))
            if unstarted:
                stripes = [unstarted[0].stripe]
                persist(lambda: runtime.apply(lambda work: recovery.give_back(work, unstarted, self._route), stripes))
            if successes:
                persist(lambda: _commit_successes(runtime, successes))


class _Rider(running.Run):
    successes: deque[tuple[Claim, Ending]] | None = None

    def commit(self, ending: Ending) -> Settled | None:
        if self.successes is None or not ending.is_plain_success(self.claim):
            return super().commit(ending)
        self.successes.append((self.claim, ending))
        self._is_reported = False  # the batch's own write says so
        return running.SUCCEEDED


def _take(queue: deque[Any]) -> Any:
    """Two threads take from these queues."""
    try:
        return queue.popleft()
    except IndexError:
        return None


def _commit_successes(runtime: Runtime, successes: list[tuple[Claim, Ending]]) -> None:
    def at_once(some: list[tuple[Claim, Ending]]) -> set[str]:
        return fast.succeed(runtime.database, [(claim, it.value, it.progress) for claim, it in some], is_reported=True)

    # The batch that ends a join is one too many for the fast statement, and all but its last fit.
    ended = at_once(successes) or at_once(successes[:-1])
    rest = [(claim, ending) for claim, ending in successes if claim.id not in ended]

    def settle(work: Work) -> None:
        work.rows(claim.id for claim, _ in rest)
        for claim, ending in rest:
            attempts.settle(work, claim.id, claim.epoch, ending)
        work.caller_has_reported = True

    if rest:
        runtime.apply(settle, [rest[0][0].stripe])
