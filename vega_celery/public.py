"""The public names."""

from vega_celery.app.tracking import shared_task, shared_workflow
from vega_celery.app.typing import TrackedTask
from vega_celery.app.vega import Vega
from vega_celery.calls.blocks import OpenJoin, Scope
from vega_celery.calls.bulk import Tally
from vega_celery.calls.finding import ErrorGroup
from vega_celery.calls.promises import Promise
from vega_celery.handles.handle import Handle
from vega_celery.lifecycle.errors import (
    Aborted,
    DeadlineExceeded,
    Failure,
    JoinFailed,
    KeyHeld,
    NotResumable,
    PayloadTooLarge,
    PromiseRejected,
    ReplayMismatch,
    SetupError,
    TaskCancelled,
    UnknownTask,
    VegaError,
    WaitCycle,
    WaitTimeout,
)
from vega_celery.lifecycle.events import Event
from vega_celery.lifecycle.flow import HeldBy
from vega_celery.lifecycle.snapshots import Awaited, Counts, LogLine, Node, Progress, Snapshot, Step, Unreadable
from vega_celery.lifecycle.states import CancelReason, State
from vega_celery.runtime.ambient import current_context
from vega_celery.runtime.cancel_signal import Signal
from vega_celery.runtime.context import Context
from vega_celery.store.invariants import Finding

__all__ = [
    "Aborted",
    "Awaited",
    "CancelReason",
    "Context",
    "Counts",
    "DeadlineExceeded",
    "ErrorGroup",
    "Event",
    "Failure",
    "Finding",
    "Handle",
    "HeldBy",
    "JoinFailed",
    "KeyHeld",
    "LogLine",
    "Node",
    "NotResumable",
    "OpenJoin",
    "PayloadTooLarge",
    "Progress",
    "Promise",
    "PromiseRejected",
    "ReplayMismatch",
    "Scope",
    "SetupError",
    "Signal",
    "Snapshot",
    "State",
    "Step",
    "Tally",
    "TaskCancelled",
    "TrackedTask",
    "UnknownTask",
    "Unreadable",
    "Vega",
    "VegaError",
    "WaitCycle",
    "WaitTimeout",
    "current_context",
    "shared_task",
    "shared_workflow",
]
