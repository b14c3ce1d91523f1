"""Runs a claimed attempt inside Celery's tracer, and settles it before any hook sees the outcome."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo
from celery import states
from celery.app.trace import TraceInfo, trace_ok_t
from celery.exceptions import Ignore, Retry, WorkerLostError, WorkerShutdown, WorkerTerminate

from vega_celery.calls import workflows
from vega_celery.lifecycle.drafts import Role
from vega_celery.lifecycle.states import State
from vega_celery.runtime import ambient, celery_private, codec
from vega_celery.runtime.ambient import Predecessor
from vega_celery.runtime.attempt import Attempt
from vega_celery.runtime.broker.messages import SERIALIZER
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.runtime.celery_results import continuations, signatures
from vega_celery.runtime.celery_results.backends import chord_reads_stored_results, for_backend
from vega_celery.runtime.core import Runtime
from vega_celery.runtime.exits import cut_off_by, ends_the_process
from vega_celery.runtime.outages import through_outage
from vega_celery.runtime.workflows.stops import Held, Parked
from vega_celery.runtime.workflows.workflow import Workflow
from vega_celery.settle import attempts
from vega_celery.settle.attempts import Ending, How, Settled
from vega_celery.store import shortcuts, stopwatch
from vega_celery.store.claims import Claim
from vega_celery.store.unit_of_work import Effects, UnitOfWork
from vega_celery.worker import endings, report_marks
from vega_celery.worker.logs import capture
from vega_celery.worker.logs.writer import writer as log_writer

if TYPE_CHECKING:
    from celery import Task
    from celery.app.task import Context

    from vega_celery.runtime.tracked import Tracked

logger = logging.getLogger("vega_celery")

SUCCEEDED = Settled(State.SUCCESS, is_cancelled=False)


class TracedAttempt(Attempt):
    """One attempt. `trace` calls Celery's tracer, which calls the task, whose `__call__` comes back to `body`."""

    is_in_a_pool = True

    def __init__(self, runtime: Runtime, task: Tracked, claim: Claim, watch: CancelWatch) -> None:
        super().__init__(runtime, task, claim, watch)
        self.has_entered = False  # whether `body` has been called
        self._ending: Ending | None = None
        self._ended_run: tuple[int, ...] = ()
        self._has_new_arguments = False
        self.mismatch: BaseException | None = None  # set if the workflow is held
        self._settled: Settled | None = None
        self.obstacle: Exception | None = None  # raised in place of the body
        self._is_reported = True  # False once some part of the report is left for later
        self._held_effects: list[Effects] = []  # followed up only after Celery's tracer has returned
        self._stopwatch = stopwatch.current() if self.is_in_a_pool else None

    def trace(self, tracer: Callable[..., Any], args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        with stopwatch.attempt(self._stopwatch) if self._stopwatch else nullcontext():
            return self._trace(tracer, args, kwargs, request)

    def _trace(self, tracer: Callable[..., Any], args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        self.serializer = request["properties"].get(SERIALIZER) or self.serializer
        self.continues = any(request.get(name) for name in ("callbacks", "errbacks", "chain", "chord"))
        if self.claim.takes_input:
            try:
                self.fed = [codec.decode(self.claim.input, self.runtime.accept)]
            except Exception as error:
                self.obstacle = error
            args = [*self.fed, *args]
        if self.claim.redelivered:
            request = {**request, "delivery_info": {**(request.get("delivery_info") or {}), "redelivered": True}}
        nesting = request.get("replaced_task_nesting")
        replacing = ambient.Replacing(self.claim.id, nesting) if nesting else None
        with ambient.within(ambient.Ambient(self, self.claim.id, replacing=replacing)):
            traced = tracer(self.claim.id, args, kwargs, request)
            if self._ending is None and traced.info is not None:
                # `before_start`, or Celery itself, raised before the body.
                self._settle(endings.of_exception(self, traced.info.retval))
            elif self._ending is not None and self._ending.how is How.RETURNED and _failed_in_tracer(traced):
                self._is_reported = False  # the row has succeeded, so its report must still say so
        for effects in self._held_effects:
            self.runtime.follow_up(effects)
        self._mark_reported()
        if self._ending is not None and self._ending.how in (How.REQUEUES, How.PARKS):
            # After a requeue the row has been sent again, so the worker must not give this message back too.
            # After a park, the tracer's answer has a large copy of its frames, which must not wait for a collection.
            if traced.info is not None:
                traced.info.retval.__traceback__ = None
            return _ignored()
        return traced

    def body(self, call: Callable[[], Any]) -> Any:
        """Takes the place of `Task.__call__`. It settles the row, and then gives Celery's tracer one of three things.

        The body's own value or error, if Celery is to report that. `Retry`, if the row will be retried. Otherwise
        `Ignore`, on which Celery does nothing, and the row's report says what became of the task.
        """
        self.has_entered = self.in_body = True
        try:
            # A row that has a record is replayed even if its task is no longer a workflow, and so is held.
            is_workflow = self.claim.is_workflow or self.task.vega_options.is_workflow
            value = self._call_as_workflow(call) if is_workflow else self._call_body(call)
            ending = endings.of_return(self, value)
        except BaseException as error:
            self.in_body = False
            if ends_the_process(error):
                raise  # the main process knows why, and settles the row
            ending = self._ending_for(error)
            if ending.how is How.RETRIES:
                self.log_state(states.RETRY, error.exc if isinstance(error, Retry) else None, error)
            settled = self._settle(ending)
            if settled is not None and self._celery_gets_error(error, ending, settled):
                self._prepare_request_for_error(ending, settled)
                raise
        else:
            self.in_body = False
            settled = self._settle(ending)
            if settled is not None and self._celery_reports(ending, settled):
                return self._value_for_celery(value, settled)
        if ending.how is How.RETRIES and settled is not None and not settled.is_cancelled:
            raise Retry
        raise Ignore

    def commit(self, ending: Ending) -> Settled | None:
        if self.log is not None:
            log_writer.catch_up([self.log])  # so that whoever sees the outcome finds the last lines
        # A retry's message is held back until Celery has stored RETRY in the result backend.
        # Otherwise RETRY could overwrite the outcome of a quick next attempt.
        holds_messages = ending.how is How.RETRIES and self.claim.reports
        return commit(self.runtime, self.claim, ending, self._held_effects if holds_messages else None)

    def _ending_for(self, error: BaseException) -> Ending:
        if isinstance(error, Parked):
            # Its frames refer to it. That circle would keep all the tracer's frames until a full collection.
            error.__traceback__ = None
        if isinstance(error, Held):
            self.mismatch = error.error
            logger.error("Workflow %s[%s] is held: %s", self.task.name, self.id, error)
        ending = endings.of_exception(self, error)
        return replace(ending, ended_run=self._ended_run, has_new_arguments=self._has_new_arguments)

    def _call_body(self, call: Callable[[], Any]) -> Any:
        if self.obstacle is not None:
            raise self.obstacle
        if (level := self.runtime.settings.log_level) is not None:
            call = partial(capture.run, self, level, call)
        with stopwatch.body(self._stopwatch) if self._stopwatch else nullcontext():
            return _sorting_exits(call)

    def _call_as_workflow(self, call: Callable[[], Any]) -> Any:
        check_undo = partial(workflows.check_undo, self.runtime)
        workflow = self.workflow = Workflow(self.runtime, self.claim, self.signal, self.serializer, check_undo)
        try:
            function = getattr(self.task, "__wrapped__", self.task.run) if self.obstacle is None else None
            return workflow.run(lambda: self._call_body(call), function)
        finally:
            self.workflow = None
            self._ended_run, self._has_new_arguments = workflow.ended_run, workflow.has_new_arguments

    def _celery_reports(self, ending: Ending, settled: Settled) -> bool:
        """Whether Celery is to store this final outcome, and run the hooks for it."""
        if settled.is_cancelled and self.task.request.chord and chord_reads_stored_results(self.task.backend):
            return False  # the task's real outcome in the backend would let the chord fire
        return ending.celery_reports

    def _celery_gets_error(self, error: BaseException, ending: Ending, settled: Settled) -> bool:
        """Whether the body's error is raised on to Celery's tracer."""
        if ending.how is How.RETRIES:
            return isinstance(error, Retry) and not settled.is_cancelled
        if ending.how is How.REQUEUES:
            return not settled.is_cancelled
        return self._celery_reports(ending, settled)

    def _prepare_request_for_error(self, ending: Ending, settled: Settled) -> None:
        request = self.task.request
        if ending.how is How.RAISED:
            request.errbacks = signatures.with_fixed_ids(request.errbacks, self.run, "errback")
        # No step follows an `Ignore`, which ends the row as a success.
        # After a cancel, the row's report deals with the next steps.
        if ending.how is How.RETURNED or settled.is_cancelled:
            _remove_next_steps(request)

    def _value_for_celery(self, value: Any, settled: Settled) -> Any:
        """Starts the steps that follow the task, and returns the value for Celery's tracer.

        The steps are started here, and not by Celery, so that a repeat would give them the same ids.
        """
        if self.continues and not settled.is_cancelled:
            self._pass_on(self.task.request, value)
        _remove_next_steps(self.task.request)
        return for_backend(self.task.backend, value) if self.claim.reports else value

    def _pass_on(self, request: Context, value: Any) -> None:
        task = self.task
        try:
            result = for_backend(task.backend, value)
            backend = self.runtime.mode.backend_to_report_to(task)
            continuations.pass_on(
                self.runtime,
                backend,
                request,
                result,
                parent_id=self.claim.parent_id,
                store=not request.ignore_result,
                after=Predecessor(self.run),
            )
        except Exception as error:
            # Not raised: the task has succeeded, and Celery would call it failed.
            self._is_reported = False
            logger.warning("What follows %s[%s] will be sent later: %r", task.name, self.id, error)

    def _settle(self, ending: Ending) -> Settled | None:
        """Commits `ending`. Returns None if the attempt had lost its claim, or if the outcome could not be stored."""
        self.is_over = True
        self._ending = replace(ending, progress=self.stored_progress()) if self._progress else ending
        try:
            if self.state_log is not None:
                through_outage(self.write_states)
            self._settled = self.commit(self._ending)
        except Exception as error:
            logger.exception("The outcome of %s[%s] cannot be stored", self.task.name, self.id)
            self._ending = Ending(How.RAISED, codec.encode_error(error, "json"))
            self._settled = self.commit(self._ending)
        return self._settled if self._ending.how is ending.how else None

    def _mark_reported(self) -> None:
        settled, ending = self._settled, self._ending
        celery_has_reported = ending and ending.celery_reports and settled and not settled.is_cancelled
        if self.claim.reports and self._is_reported and celery_has_reported:
            report_marks.note(self.runtime.database, self.claim, at_once=self.continues or not self.is_in_a_pool)


def commit(runtime: Runtime, claim: Claim, ending: Ending, held: list[Effects] | None = None) -> Settled | None:
    """Settles the claim's row, retrying through an outage. Returns None if the claim was lost.

    With `held`, no message is sent: the transaction's effects are appended to `held`, for the caller to follow up.
    """

    def write() -> Settled | None:
        if ending.is_plain_success(claim):
            success = (claim, ending.value, ending.progress)
            effects = Effects()
            to_send = effects.messages if runtime.mode.publishes else None
            if shortcuts.succeed(runtime.database, [success], to_send=to_send):
                if to_send:
                    runtime.follow_up(effects)
                return SUCCEEDED
        if held is None:
            return runtime.apply(settle, [claim.stripe])
        settled, effects = runtime.commit(settle, [claim.stripe])
        held.append(effects)
        return settled

    def settle(work: UnitOfWork) -> Settled | None:
        # A branch's end is counted in its join's row, so one statement reads both rows.
        work.rows([claim.id, claim.parent_id] if claim.parent_id and claim.role == Role.BRANCH else [claim.id])
        return attempts.settle(work, claim.id, claim.epoch, ending)

    return through_outage(write)


def attempt_awaiting_body(task: Task[Any, Any]) -> TracedAttempt | None:
    """The attempt whose body this call of `task` is. None for a plain call, as when a body calls its own task."""
    attempt = ambient.current().attempt
    if isinstance(attempt, TracedAttempt) and not attempt.has_entered and attempt.task.name == task.name:
        return attempt
    return None


def skipped() -> Any:
    """What the tracer returns for a delivery that got no claim."""
    return _ignored()


def _ignored() -> Any:
    """What the tracer returns for `Ignore`: the message is acknowledged and nothing is recorded."""
    try:
        raise Ignore("the task's row has the last word")
    except Ignore as ignore:
        info = ExceptionInfo(internal=True)
        return trace_ok_t(info, TraceInfo(states.IGNORED, ignore.with_traceback(None)), 0.0, None)


def _failed_in_tracer(traced: Any) -> bool:
    """Whether Celery's tracer ended on an exception other than `Ignore`."""
    return traced.info is not None and traced.info.state != states.IGNORED


def _remove_next_steps(request: Context) -> None:
    request.callbacks = request.chain = request.chord = None


def _sorting_exits(call: Callable[[], Any]) -> Any:
    """A body's own `sys.exit()` fails its task, with the error that Celery would give, and the process lives on.

    The worker's own exit goes on, even if the body's clean-up has raised something else.
    """
    try:
        return call()
    except SystemExit as exited:
        if isinstance(exited, WorkerShutdown | WorkerTerminate) or celery_private.was_told_to_exit():
            raise
        raise WorkerLostError(f"the task called sys.exit({exited.code!r})") from exited
    except Exception as error:
        if exiting := cut_off_by(error):
            raise exiting from error
        raise
