"""One stretch of a workflow on a worker: gives each call its recorded answer, or lets it be made and records it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeVar

from celery.exceptions import TaskPredicate
from kombu import Producer

from vega_celery.lifecycle import promises as promise_rows
from vega_celery.lifecycle.errors import Aborted, ClaimLost
from vega_celery.lifecycle.offers import Likeness
from vega_celery.lifecycle.states import CancelReason
from vega_celery.lifecycle.workflows import MOST_CALLS, TASK_WORK, Call, CallKind
from vega_celery.runtime import codec, django_link
from vega_celery.runtime.cancel_signal import Signal
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.exits import being_handled, cut_off_by, ends_the_process
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.spellings import Text
from vega_celery.runtime.workflows import doubts, matching, mismatches, sites
from vega_celery.runtime.workflows.awaiting import Awaiting
from vega_celery.runtime.workflows.branches import Pairs
from vega_celery.runtime.workflows.causes import Causes
from vega_celery.runtime.workflows.closures import Closures
from vega_celery.runtime.workflows.digests import Digests
from vega_celery.runtime.workflows.inputs import Inputs
from vega_celery.runtime.workflows.record import Asked, Record
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.settle import promises, runs
from vega_celery.settle.records import carrying, offering, recording, starts
from vega_celery.store import shortcuts, waits, workflows
from vega_celery.store.claims import Claim
from vega_celery.store.database import stripe_of
from vega_celery.store.unit_of_work import FEW, UnitOfWork

T = TypeVar("T")

Undo = Callable[[], bytes]
"""Composes an undo's message, and returns its stored draft. A replay does not call it."""


@dataclass
class OpenCall:
    """The call that the body is making. Whatever is called meanwhile belongs to it, and is not recorded."""

    workflow: Workflow
    call: Call
    digest: Text  # the call's likeness, in each spelling
    started: list[str] = field(default_factory=list)  # the ids of the tasks that were started inside it
    pairs: Pairs | None = None  # of a join that no carried join is the same as
    # Those that may take an offer, and whether each was given the value of a call that was undone.
    parts: dict[Likeness, bool] = field(default_factory=dict)
    renews_ids: bool = False  # see `Origin.renews_ids`
    is_placed: bool = False  # of a start: its own task has been given its id

    @property
    def is_due(self) -> bool:
        """Whether the call has yet to be made."""
        return not self.call.is_answered


_inside: ContextVar[OpenCall | None] = ContextVar("vega_open_call", default=None)


class Workflow:
    def __init__(
        self, runtime: Runtime, claim: Claim, signal: Signal, serializer: str, check_undo: Callable[[Any], Undo]
    ) -> None:
        self.runtime = runtime
        self.claim = claim
        self.signal = signal
        self.serializer = serializer
        self.check_undo = check_undo
        self.digests = Digests(serializer)
        self.awaiting = Awaiting()
        self.record = Record(())
        self.open_blocks: set[str] = set()  # the ids of the scopes and open joins whose blocks the body is in
        self.ended_run: tuple[int, ...] = ()
        self.has_new_arguments = False  # the body has asked for a retry with other arguments
        self.inputs = Inputs()
        self._closures = Closures(self.digests, None)
        self._causes = Causes()
        self._check: doubts.Check | None = None
        self._module: str | None = None
        self._names: dict[str, str] = {}  # by a task's id
        self._turn = threading.Lock()
        self._stop: BaseException | None = None  # once this is set the stretch is over, and every call raises it
        self._interrupted: tuple[Call, BaseException] | None = None  # a call that was left with no answer
        self._promises: dict[str, str] = {}  # by id, the names of those that may have no row yet
        self._atomic_depth = django_link.atomic_depth()

    @property
    def inside(self) -> OpenCall | None:
        opened = _inside.get()
        return opened if opened is not None and opened.workflow is self else None

    @property
    def is_in_step(self) -> bool:
        return self.inside is not None and self.inside.call.kind == CallKind.STEP

    @property
    def is_repeating(self) -> bool:
        """Whether the body is in code that other stretches run too: a replay, or the unwinding for a park."""
        is_replay = self._check is not None or (self.record.next is not None and not self.is_in_step)
        return is_replay or isinstance(self._stop, Parked | Held)

    @property
    def has_earlier_attempt(self) -> bool:
        return bool(self.claim.retries) or self.claim.origin_id is not None

    def name_of(self, task_id: str) -> str:
        """What the record, and a message, call a task."""
        return self._names.get(task_id) or f"task {task_id}"

    def note_start(self, call: Call) -> None:
        self.digests.note_start(call)
        if call.target is not None:
            self.inputs.note_start(call)
            self._names.setdefault(call.target, call.name)

    def run(self, body: Callable[[], T], function: Callable[..., Any] | None) -> T:
        """Runs the body from the top. Raises `Parked` or `Held` in place of whatever the body did after that.

        `function` is the one that the user wrote, or None if `body` only raises an obstacle.
        """
        self._module = getattr(function, "__module__", None)
        self._closures = Closures(self.digests, function)
        try:
            self._read_record()
            value = body()
            if self._stop is None and self.record.next is None and self._check is None:
                self.awaiting.require_none()
                self._write_promises()  # the body may have returned one
        except BaseException as error:
            if not ends_the_process(error):
                self._end(error)
                if not isinstance(error, Parked | Held):
                    self.ended_run = self._causes.ended_run(error, self.record.calls)
            raise
        finally:
            self._causes = Causes()  # its exceptions hold the frames that hold this object
        self._end(None)
        return value

    def stop(self, why: BaseException) -> NoReturn:
        self._stop = self._stop or why
        raise self._stop

    @contextmanager
    def stopping_in_doubt(self, call: Call) -> Iterator[None]:
        """A cancelled run cannot be held, and goes on after the block: its clean-up is new work."""
        try:
            yield
        except (matching.InDoubt, matching.SitesUnknown) as why:
            if not self.signal.aborted:
                self.stop(doubts.ask(self.commit, self.claim, self.record, call, why))

    def foresee(self, asked: Asked) -> Call:
        """The call as it would begin, past the end of the record. It is not made."""
        self._require_turn(asked)
        try:
            return self._new(asked, None)
        finally:
            self._turn.release()

    def take_back(self, number: int, even_if_broken: bool = False) -> set[int]:
        """Takes the parts of that carried call off offer. Returns its branches that have lent one already."""
        return self.commit(partial(offering.take_back, claim=self.claim, number=number, even_if_broken=even_if_broken))

    def require_going(self) -> None:
        if self._stop is not None:
            raise self._stop

    def note_promise(self, name: str) -> None:
        """A promise gets its row before the next new call, so that a replay makes no statement for it."""
        promise_id = promise_rows.id_of(name)
        self._names[promise_id] = f"promise {name!r}"
        if promise_id not in self.record.targets:
            self._promises[promise_id] = name

    @contextmanager
    def calling(self, asked: Asked, target: str | None = None, undo: Undo | None = None) -> Iterator[OpenCall]:
        """Gives the call its place in the record. If it `is_due`, the block makes it, and passes its answer to `write`.

        An exception from the block becomes the call's answer. Pass the call to `answer` afterwards.
        """
        self._require_turn(asked)
        try:
            call = self._new(asked, target) if self.record.next is None else self._replayed(asked)
            opened = OpenCall(self, call, asked.digest)
            token = _inside.set(opened)
            try:
                self._causes.note_handling(opened.call.number, sys.exc_info()[1])
                if opened.call.number == self.record.length:
                    self._begin(opened, undo)
                try:
                    yield opened
                except Exception as error:
                    self._fail(opened, error)
            except BaseException as error:
                if opened.is_due and self._stop is None and not self.signal.seen:
                    self._interrupted = (opened.call, error)
                raise
            finally:
                _inside.reset(token)
        finally:
            self._turn.release()

    def write(self, opened: OpenCall, call: Call, check: recording.Change | None = None) -> None:
        """Records a call that changes no task. `check` sees the row first if the workflow may have been cancelled."""
        opened.call = call
        try:
            if through_outage(lambda: shortcuts.record(self.runtime.database, self.claim, call)):
                self.record.add(call)
            else:
                self.change(opened, check)
        except Exception as error:
            self.stop(error)  # a body that went on would leave a gap in its record

    def change(
        self,
        opened: OpenCall,
        change: recording.Change | None,
        stripes: Iterable[int] = (),
        producer: Producer | None = None,
    ) -> None:
        """Commits the change and the call's answer together."""
        record = partial(recording.record, claim=self.claim, call=opened.call, change=change)
        stored, reason = self.commit(record, stripes, producer)
        opened.call = stored
        self.record.add(stored)
        self.signal.seen = self.signal.seen or reason

    def commit(
        self, change: Callable[[UnitOfWork], T], stripes: Iterable[int] = (), producer: Producer | None = None
    ) -> T:
        """A soft time limit does not end the wait for the database, or the body would not know what was stored."""
        wanted = [self.claim.stripe, *stripes]
        try:
            return through_outage(lambda: self.runtime.apply(change, wanted, producer))
        except ClaimLost:
            self.signal.seen = self.signal.seen or CancelReason.DEDUPE
            self.stop(Aborted(CancelReason.DEDUPE))

    def answer(self, call: Call) -> Any:
        """The call's value. Raises its error."""
        if call.has_error:
            raise self.error_of(call)
        try:
            value = codec.decode(call.value, self.runtime.accept)
        except Exception as error:
            self.stop(Held(f"the recorded value of {mismatches.describe(call)} cannot be read: {error}"))
        self.inputs.note_answer(call, value)
        if call.is_reused and call.kind == CallKind.STEP and isinstance(value, str) and self._is_key(call, value):
            self.inputs.note_reused_key(call)
        return value

    def error_of(self, call: Call) -> BaseException:
        error = codec.decode_error(call.value or b"", self.runtime.accept)
        self._causes.note_raised(call.number, error)
        return error

    def raise_if_aborted(self, kind: str) -> None:
        """A cancelled workflow may clean up while it handles `Aborted`, and may not wait."""
        if self.signal.aborted:
            is_clean_up = any(isinstance(error, Aborted) for error in being_handled(sys.exc_info()[1]))
            if not is_clean_up or kind in (CallKind.WAIT, CallKind.SLEEP):
                raise Aborted(self.signal.seen)

    def _is_key(self, step: Call, value: str) -> bool:
        """Whether the step has given its `step_id`, or is one of several that are alike and go by their order."""
        is_one_of_several = not step.digest.endswith("#1") or self.record.carried.has_like(step)
        return is_one_of_several or self.claim.key_for(step.identity) in value

    def _read_record(self) -> None:
        claim = self.claim
        try:
            if claim.calls is not None:
                self.record = Record(through_outage(lambda: workflows.read(self.runtime.database, claim.id)))
            elif self.has_earlier_attempt:
                self.record = Record(self.commit(lambda work: carrying.carry_over(work, claim)))
            self._check = doubts.check_if_due(self.commit, claim, self.record)
            if self._check is not None:
                self.record = self._check.record
        except starts.NotYet as not_yet:
            self.stop(Parked(not_yet.wait))
        except Exception as error:
            self.stop(Held(f"its record cannot be read: {error!r}"))

    def _end(self, error: BaseException | None) -> None:
        if self._check is not None:
            check, self._check = self._check, None
            self._stop = check.end()
        recorded = self.record.next
        # A retry may take another path, or give up on purpose. But a bad deploy must not undo its earlier attempts.
        if recorded is None and isinstance(error, Exception) and self._causes.is_slip(error, self._module):
            recorded = self.record.carried.next_owing
        if self._stop is None and recorded is not None:
            self._stop = Held(mismatches.short_of(recorded, error))
        stop = self._stop
        self._stop = stop or RuntimeError("the workflow's body has ended, so nothing more can be recorded")
        if stop is not None and stop is not error:
            raise stop

    def _require_turn(self, asked: Asked) -> None:
        self.require_going()
        if exiting := next(filter(ends_the_process, being_handled(sys.exc_info()[1])), None):
            raise exiting  # the run will be recovered, and its replay will not come to this call
        if self._interrupted is not None:
            call, error = self._interrupted
            if not (isinstance(error, TaskPredicate) and error in being_handled(sys.exc_info()[1])):
                self.stop(RuntimeError(mismatches.interrupted(call, error)))
        if (outer := self.inside) is not None:
            raise RuntimeError(
                f"{mismatches.describe(asked)} is refused inside {mismatches.describe(outer.call)}: "
                "make it in the workflow's own body, before or after"
            )
        self.awaiting.require_none()
        if django_link.atomic_depth() > self._atomic_depth:
            raise RuntimeError(
                f"{mismatches.describe(asked)} is refused inside atomic(), whose rollback its record would outlive: "
                "put the atomic() block inside a step"
            )
        if not self._turn.acquire(blocking=False):
            self.awaiting.refuse_second()

    def _replayed(self, asked: Asked) -> Call:
        recorded = self.record.next
        assert recorded is not None
        if self.has_earlier_attempt:
            self.record.respell(asked)
        call = self.record.replay(asked)
        if call is None:
            self.stop(Held(mismatches.differs(recorded, asked)))
        if self._check is not None:
            self._check.sites[call.own_key] = sites.current(below=Workflow.run.__code__)
        if not call.is_answered:
            self.raise_if_aborted(call.kind)
        return call

    def _new(self, asked: Asked, target: str | None) -> Call:
        if self._check is not None:
            self.stop(Parked(doubts.AT_ONCE))
        self.raise_if_aborted(asked.kind)
        if self.record.length >= MOST_CALLS:
            self.stop(Held(mismatches.too_long(f"recorded {MOST_CALLS:,} calls")))
        self._write_promises()
        given = self.inputs.parts_of(asked.arguments)
        closure, held = (asked.then, []) if asked.function is None else self._closures.of(asked.function, given)
        site = sites.current(below=Workflow.run.__code__)
        call = self.record.new(asked, site, self.inputs.of([*given, *held]), closure)
        if asked.first_digest is not None and (self.claim.attempt > 1 or self.has_earlier_attempt):
            # Before its rename the step may have been cut short, which left no record. It keeps that `step_id`.
            call = call._replace(key=call.digest.replace(call.likeness, asked.first_digest))
        if self.has_earlier_attempt:
            self.record.respell(asked)
            call = self._matched(call, asked)
        return call if target is None else call._replace(target=target)

    def _matched(self, call: Call, asked: Asked) -> Call:
        asked = asked._replace(takes_reused_key=self.inputs.has_reused_key(call))
        carried = self.record.carried
        with self.stopping_in_doubt(call):
            matched = matching.matched(call, asked, carried)
            # An open join that is kept takes its `then` back as its block ends, since until then it may be replaced.
            is_kept_open = matched.kind == CallKind.OPEN and matched.is_answered
            number = carried.taken_by(matched) if matched.kind in TASK_WORK and not is_kept_open else None
            is_anew = matched.target is None
            broken = set() if number is None else self.take_back(number, even_if_broken=is_anew)
            if number is not None and broken and not is_anew:
                matched = matching.matched(call, asked._replace(broken=broken), carried)
                if carried.taken_by(matched) == number:
                    self.take_back(number, even_if_broken=True)
            return matched
        return carried.with_own_key(call)

    def _begin(self, opened: OpenCall, undo: Undo | None) -> None:
        """Drafts a new call's undo, and records the call if its answer was carried over."""
        try:
            if undo is not None and opened.call.undo is None and not opened.call.has_error:
                opened.call = opened.call._replace(undo=undo())
        except Exception as error:
            self._fail(opened, error)
        else:
            if opened.call.is_answered:
                self.write(opened, opened.call)

    def _fail(self, opened: OpenCall, error: Exception) -> None:
        """Records the error as the call's answer. `Retry` and its like are for Celery, and are no answer."""
        if exiting := cut_off_by(error):
            raise exiting
        if self._stop is not None or isinstance(error, TaskPredicate) or not opened.is_due:
            raise error
        self.write(opened, opened.call.failed(codec.encode_error(error, self.serializer)))

    def _write_promises(self) -> None:
        def write(work: UnitOfWork, ids: list[str]) -> None:
            work.rows([self.claim.id, *ids])
            row = runs.claimed(work, self.claim)
            for promise_id in ids:
                waits.use(work, row, promises.ensure(work, promise_id, self._promises[promise_id]))

        unwritten = list(self._promises)
        if unwritten and self.claim.calls:
            used = through_outage(lambda: waits.used(self.runtime.database, self.claim.id, list(self._promises)))
            unwritten = [promise_id for promise_id in unwritten if promise_id not in used]
        for start in range(0, len(unwritten), FEW):
            batch = unwritten[start : start + FEW]
            self.commit(partial(write, ids=batch), map(stripe_of, batch))
        self._promises = {}
