"""`ctx.step`: calls a function in place, and records what it returned or raised."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType
from typing import Any

from celery import Task
from kombu.exceptions import EncodeError

from vega_celery.lifecycle import values
from vega_celery.lifecycle.errors import PayloadTooLarge
from vega_celery.lifecycle.states import CancelReason
from vega_celery.lifecycle.workflows import Answer, Call, CallKind, last_failures
from vega_celery.runtime import aliases, checks, codec, spellings
from vega_celery.runtime.tracked import is_tracked
from vega_celery.runtime.workflows import mismatches
from vega_celery.runtime.workflows.record import Asked
from vega_celery.runtime.workflows.workflow import OpenCall, Undo, Workflow
from vega_celery.store.rows import Row
from vega_celery.store.unit_of_work import UnitOfWork


def step(workflow: Workflow, function: Callable[..., Any], args: Any, kwargs: Any, name: str | None, undo: Any) -> Any:
    """The step's value or, in an `async def` workflow, a coroutine that gives it."""
    workflow.require_going()
    if not callable(function):
        raise TypeError(f"ctx.step takes a function and then its arguments, not {checks.brief(function)}")
    while isinstance(function, partial):
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    call = partial(function, *args, **kwargs)
    names: list[str] = []
    if name is None:
        name = _name_of(function)
        names = _names_of_task(function)
    else:
        name = checks.identifier("name", name)
        call = partial(_unless_it_takes_the_name, call)
    others = tuple(dict.fromkeys(other for other in names if other != name))
    digest = workflow.digests.spelled("step", spellings.of_name(name, others), args, kwargs)
    asked = Asked(CallKind.STEP.value, name, digest, (args, kwargs), function, aliases=others)
    if name in names and name != names[0]:  # the function is named as its task is, and was renamed with it
        asked = asked._replace(first_digest=workflow.digests.of("step", names[0], args, kwargs))
    checked_undo = None if undo is None else workflow.check_undo(undo)
    if workflow.awaiting.is_async and workflow.inside is None:
        return workflow.awaiting.later(
            mismatches.describe(asked), lambda: _run_async(workflow, asked, checked_undo, call)
        )
    if inspect.iscoroutinefunction(function) and workflow.inside is None:
        raise TypeError(f"the step {name} is `async def`, so its workflow must be too, and must await it")
    with workflow.calling(asked, undo=checked_undo) as opened:
        if was_due := opened.is_due:
            with _running(opened):
                _answer(opened, call())
    return _outcome(opened, was_due)


async def _run_async(workflow: Workflow, asked: Asked, undo: Undo | None, call: Callable[[], Any]) -> Any:
    with workflow.calling(asked, undo=undo) as opened:
        if was_due := opened.is_due:
            with _running(opened):
                value = call()
                _answer(opened, await value if inspect.iscoroutine(value) else value)
    return _outcome(opened, was_due)


@contextmanager
def _running(opened: OpenCall) -> Iterator[None]:
    """Records the answer that the block has given the call, or notes how long it took to fail."""
    workflow = opened.workflow
    is_new = opened.call.number == workflow.record.length
    # If the step is cut short, its beginning tells that its undo is missing, or that the body went on from a failure.
    # The write also stops the clean-up of an attempt that has lost its claim.
    # Of a renamed step, it tells which name its `step_id` was made from.
    is_telling = opened.call.undo is not None or not isinstance(opened.digest, str)
    if is_new and (is_telling or workflow.signal.seen or last_failures(workflow.record.calls)):
        workflow.write(opened, opened.call, check=partial(_unless_cancelled, workflow))
    began = time.monotonic()
    try:
        yield
    finally:
        started = values.to_json(opened.started) if opened.started else None
        opened.call = opened.call._replace(took=time.monotonic() - began, detail=started)
    workflow.write(opened, opened.call)


def _unless_cancelled(workflow: Workflow, work: UnitOfWork, row: Row, call: Call) -> Call:
    """A step that a cancel keeps from beginning is not recorded, or it would pass for one that was cut short."""
    if row.reason is not None:
        workflow.signal.seen = CancelReason(row.reason)
        workflow.raise_if_aborted(CallKind.STEP)
    return call


def _answer(opened: OpenCall, value: Any) -> None:
    workflow = opened.workflow
    what = f"the value of the step {opened.call.name}"
    try:
        stored = None if value is None else codec.encode(value, workflow.serializer)
        checks.size(what, stored or b"", workflow.runtime.settings.max_payload_bytes)
        codec.decode(stored, workflow.runtime.accept)
        opened.call = opened.call.answered(stored)
    except Exception as error:
        why = error if isinstance(error, PayloadTooLarge) else EncodeError(f"{what} cannot be stored: {error}")
        opened.call = opened.call._replace(answer=Answer.UNSTORED.value, value=codec.encode_error(why, "json"))


def _outcome(opened: OpenCall, was_due: bool) -> Any:
    if was_due:
        opened.workflow.raise_if_aborted(CallKind.STEP)
    return opened.workflow.answer(opened.call)


def _unless_it_takes_the_name(call: "partial[Any]") -> Any:
    """`name=` names the step. Whoever meant it for the function would have the function run without it."""
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(TypeError, ValueError):  # a built-in may have no signature
        parameters = inspect.signature(call).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds
    if ("name" in parameters or takes_any) and "name" not in call.keywords:
        raise TypeError(
            f"name= names the step, and {_name_of(call.func)} takes a name too. To give it to the function, write "
            "ctx.step(functools.partial(function, name=...)). To name the step, call the function from one of your own"
        )
    return call()


def _name_of(function: Any) -> str:
    """Without the module or an enclosing function, so that moving the function changes nothing.

    A lambda is named for what it uses, or one that a deploy adds would be taken for the next.
    """
    if getattr(function, "__name__", None) == "<lambda>" and (names := sorted(_names_in(function.__code__))):
        return f"lambda: {', '.join(names)}"[: checks.MAX_ID_LENGTH]
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", None) or type(function).__name__
    return str(name).rpartition("<locals>.")[2]


def _names_of_task(function: Any) -> list[str]:
    """If the function is a renamed task, the last part of each of its names, the first name's first."""
    if not (isinstance(function, Task) and is_tracked(function) and aliases.of(function)):
        return []
    return [name.rpartition(".")[2] for name in (*function.vega_options.aliases, function.name)]


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names. Comprehensions have code of their own only up to Python 3.11."""
    return set(code.co_names).union(*(_names_in(it) for it in code.co_consts if isinstance(it, CodeType)))
