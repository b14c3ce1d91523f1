"""Says why a workflow is held."""

import shlex
import traceback
from collections.abc import Iterable
from types import FrameType

from celery.utils.saferepr import saferepr

from vega_celery.lifecycle.workflows import CARRIED, Call, CallKind
from vega_celery.runtime.workflows import sites
from vega_celery.runtime.workflows.record import Asked

_WAY_OUT = (
    "If the code has changed, roll it back, guard the change with ctx.patched, or give a renamed task its old name in "
    "aliases, and then resume the run. "
    "If not, the body uses a time, a random value or a query outside a step"
)
_FORMS: dict[str, str] = {
    CallKind.STEP: "the step {}",
    CallKind.START: "the start of {}",
    CallKind.OPEN: "the start of {}",
    CallKind.ADD: "the branch {}",
    CallKind.BORROW: "the branch {}",
    CallKind.CLOSE: "the end of {}",
    CallKind.WAIT: "the wait for {}",
    CallKind.PATCH: "ctx.patched({!r})",
}


def describe(call: Call | Asked) -> str:
    return _FORMS.get(call.kind, "{}").format(call.name)


def differs(recorded: Call, asked: Asked) -> str:
    made = describe(asked)
    if made == describe(recorded):
        made += " with other arguments" if asked.kind in (CallKind.STEP, CallKind.START) else ", but another one"
    line = _line(traceback.walk_stack(None))
    return f"call {recorded.number + 1} was {describe(recorded)}, and is now {made}{line}. {_WAY_OUT}"


def short_of(recorded: Call, error: BaseException | None) -> str:
    did = "returned"
    if error is not None:
        did = f"raised {saferepr(error, 500)}{_line(reversed(list(traceback.walk_tb(error.__traceback__))))}"
    which = f"call {recorded.number + 1}" if recorded.number < CARRIED else "a call of an earlier attempt"
    return f"{which} was {describe(recorded)}, and now the body has {did} before it. {_WAY_OUT}"


def in_doubt(task_id: str, name: str, why: str, may_reuse: bool) -> str:
    def command(option: str) -> str:
        return f"`{shlex.join(['vega', 'resume', task_id, option, name])}`"

    reuse = f", and {command('--reuse')} gives it the earlier outcome instead" if may_reuse else ""
    return (
        f"{why}{_line(traceback.walk_stack(None))}. {command('--repeat')} makes the call{reuse}. "
        "Or mend the code, and then resume the run"
    )


def interrupted(call: Call, error: BaseException) -> str:
    return (
        f"{describe(call)} was interrupted by {type(error).__name__}, which a replay cannot repeat, "
        "so the workflow cannot go on from there: put a timeout inside the step, and let it raise an ordinary exception"
    )


def too_long(what: str) -> str:
    return (
        f"the run has {what}, which is the most that one may{_line(traceback.walk_stack(None))}. "
        "Before that, a long loop must start a successor with `loop.delay(state)` and return"
    )


def _line(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    for frame, number in sites.of_the_user(innermost_first):
        return f", at {frame.f_code.co_filename}:{number}"
    return ""
