"""Runs a real stretch of a workflow in a thread, which stands still at each stop until the machine lets it go on.

It stops before each call, inside each step, and between the end of the body and the commit of that ending.
"""

import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from tests.machine.base import MAX_RECOVERIES
from tests.support import current, task, vega
from tests.support.current import workflow
from tests.support.waits import PATIENCE
from vega_celery import ReplayMismatch, current_context
from vega_celery.app.inline import runner
from vega_celery.runtime.broker import messages
from vega_celery.runtime.cancel_signal import CancelWatch
from vega_celery.store import outbox

OVER = ("over", None)
DEVIATIONS = ("makes another call", "returns", "raises")
_END_THE_THREAD = object()
_UNSEND = "UPDATE vega_tasks SET sent_at = 0 WHERE id = :id AND sent_at > 0"  # a shortcut has marked it as sent


class Order(NamedTuple):
    """How a stretch is to go on."""

    hears: bool  # whether its worker has told it of a cancel, or of the loss of its claim
    outcome: tuple  # of the step that it is in


@task
def plain(index_or_value):
    """A child or an undo. Never run: the machine plays the worker."""


@workflow(bind=True, max_retries=None, max_recoveries=MAX_RECOVERIES)
def acted_out(self, program, index=None):
    stretch, raised = threading.current_thread(), None
    stretch.enter(current_context())
    try:
        return stretch.act_out(program["calls"])
    except BaseException as error:
        raised = type(error).__name__
        if isinstance(error, Exception) and self.request.retries < program["retries"]:
            raise self.retry(exc=error, countdown=0) from error
        raise
    finally:
        if raised != "KeyboardInterrupt":
            stretch.stop_at("end", raised)


class Stretch(threading.Thread):
    def __init__(self, task_id, deviation):
        """`deviation` is what a bad deploy has done to the body: a call's index, and what it does in its place."""
        super().__init__(daemon=True)
        self.task_id, self.deviation, self.runtime = task_id, deviation, vega.runtime
        self.answers, self.step_id, self._hears = [], None, False
        self._stops, self._orders = SimpleQueue(), SimpleQueue()
        self.start()
        self._reach_a_stop()

    def go_on(self, order):
        self._hears = self._hears or order.hears
        self._orders.put(order)
        self._reach_a_stop()

    def end(self):
        self._orders.put(_END_THE_THREAD)
        self.join(PATIENCE)

    def _reach_a_stop(self):
        self.stop = self._stops.get(timeout=PATIENCE)
        if isinstance(self.stop, BaseException):
            raise self.stop

    def run(self):
        runtime = self.runtime
        try:
            current.site.sql(_UNSEND, id=self.task_id)
            (stored,) = outbox.take_unsent(runtime.database, [self.task_id])
            message = messages.for_row(runtime.app, runtime.database.id, stored, runtime.accept)
            with suppress(ReplayMismatch):
                runner._run(runtime, runtime.app.tasks[stored.name], stored, message)
            self._stops.put(OVER)
        except BaseException as error:
            self._stops.put(error)

    def enter(self, context):
        self.claim, watch = context.claim, CancelWatch(self.runtime.database, None)
        watch.claims = [self.claim]
        context.signal._ask = lambda: watch.reason(self.task_id) if self._hears else None

    def stop_at(self, *stop):
        self._stops.put(stop)
        if (order := self._orders.get()) is _END_THE_THREAD:
            raise KeyboardInterrupt
        return order

    def act_out(self, calls):
        handles = {}
        for index, call in enumerate(calls):
            self.stop_at("call", index)
            if self.deviation[0] == index:
                return self._deviate(self.deviation[1])
            try:
                self.answers.append(("value", self._make(index, call, handles)))
            except Exception as error:
                self.answers.append(("error", type(error).__name__))
                if not call.get("is_caught"):
                    raise
        return self.task_id

    def _deviate(self, how):
        if how == "raises":
            raise KeyError(how)
        return None if how == "returns" else current_context().step(_step, -1)

    def _make(self, index, call, handles):
        undo = plain.s() if call.get("has_undo") else None
        match call["kind"]:
            case "step":
                return current_context().step(_step, index, undo=undo)
            case "start":
                child = acted_out.s(call["program"], index) if call["program"] else plain.s(index)
                handles[index] = child.apply_async(undo=undo)
                return handles[index].id
            case "ready" | "cancel":
                return getattr(handles[call["start"]], call["kind"])()
            case "sleep":
                return current_context().sleep(call["timeout"])
        handle = handles[call["start"]] if call["kind"] == "wait" else vega.promise(call["name"])
        return handle.get(timeout=call["timeout"])


def _step(index):
    """No method of the stretch, whose attributes would count as the step's input, and differ in each attempt."""
    stretch = threading.current_thread()
    stretch.step_id = current_context().step_id
    how, what = stretch.stop_at("step", index).outcome
    if how == "error":
        raise ArithmeticError("it broke")
    return what
