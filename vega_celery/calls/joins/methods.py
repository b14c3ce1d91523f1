"""`vega.wait_all`, `wait_one`, `wait_n` and `map`. Each starts a join when called, and gives a signature from `.s`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, Generic, ParamSpec

from vega_celery.calls import starter
from vega_celery.calls.joins import workflows
from vega_celery.calls.joins.call import JoinCall, JoinSignature
from vega_celery.calls.joins.drafter import JoinDrafter
from vega_celery.calls.joins.spool import Spool
from vega_celery.handles.handle import Handle, existing
from vega_celery.runtime import ambient
from vega_celery.runtime.core import Runtime

P = ParamSpec("P")
Branches = Iterable[Any] | Mapping[Any, Any]


class JoinMethod(Generic[P]):
    def __init__(self, runtime: Runtime, describe: Callable[P, JoinCall]) -> None:
        self._runtime = runtime
        self._describe = describe
        self.__doc__ = describe.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Handle[Any]:
        return self._runtime.in_one_mode(start, self._runtime, self._describe(*args, **kwargs))

    def s(self, *args: P.args, **kwargs: P.kwargs) -> JoinSignature:
        return JoinSignature.of(self._runtime.app, self._describe(*args, **kwargs))

    def si(self, *args: P.args, **kwargs: P.kwargs) -> JoinSignature:
        signature = self.s(*args, **kwargs)
        signature.set(immutable=True)
        return signature


def start(runtime: Runtime, call: JoinCall, fed: tuple[Any, ...] = ()) -> Handle[Any]:
    """Drafts and writes a join. `fed` goes in front of each branch's arguments."""
    if workflow := ambient.recorder(runtime):
        return existing(runtime, workflows.start_join(workflow, call, fed, lambda call: start(runtime, call, fed)))
    drafter = JoinDrafter(runtime, call, fed)
    with closing(Spool()) as spool:
        draft, place = drafter.placed(spool=spool)
        join_id = starter.start(runtime, draft, place, starter.producer_in(runtime, call.options))
        return existing(runtime, join_id)


def wait_all(branches: Branches, then: Any = None, **options: Any) -> JoinCall:
    """Fires when every branch has ended, at most `tolerate` of them without success.

    Options: `merge`, `tolerate`, `cancel_rest`, `deadline`, `backup_after`, `compensate`, and those of any task.
    """
    return JoinCall.of("wait_all", branches, then, options)


def wait_one(branches: Branches, then: Any = None, **options: Any) -> JoinCall:
    """Fires with the first success. Options: `cancel_rest`, `deadline`, `compensate`, and those of any task."""
    return JoinCall.of("wait_one", branches, then, options, need=1)


def wait_n(n: int, branches: Branches, then: Any = None, **options: Any) -> JoinCall:
    """Fires with the first `n` successes, in branch order. Takes the options of `wait_one`."""
    return JoinCall.of("wait_n", branches, then, options, need=n)


def map(task: Any, items: Branches, then: Any = None, **options: Any) -> JoinCall:
    """Runs `task(item)` for each item, and fires like `wait_all`. Takes its options, and `max_parallel`."""
    if task is None:
        raise TypeError("map needs a task, not None")
    return JoinCall.of("map", items, then, options, task=task)
