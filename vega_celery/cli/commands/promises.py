"""`vega resolve` and `vega reject`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from kombu.exceptions import EncodeError

from vega_celery.calls.promises import Promise
from vega_celery.cli import session
from vega_celery.inspection import lookup, parsing, phrases
from vega_celery.lifecycle.errors import PromiseRejected
from vega_celery.lifecycle.states import State
from vega_celery.runtime import checks
from vega_celery.store.reads import causes

_DECIDED = {State.SUCCESS: "resolved", State.ERROR: "rejected", State.CANCELLED: "cancelled"}

_name_argument = click.argument("name", callback=session.parsed_by(partial(checks.identifier, "it")))


@click.command()
@_name_argument
@click.argument("value", metavar="[JSON]", required=False, callback=session.parsed_by(parsing.json_value))
@session.json_option
def resolve(name: str, value: Any, as_json: bool) -> None:
    """Make a promise succeed, with a value or with null."""
    _decide(name, State.SUCCESS, lambda promise: promise.resolve(value), as_json)


@click.command()
@_name_argument
@click.argument("message")
@session.json_option
def reject(name: str, message: str, as_json: bool) -> None:
    """Make a promise fail with PromiseRejected(MESSAGE)."""
    _decide(name, State.ERROR, lambda promise: promise.reject(PromiseRejected(message)), as_json)


def _decide(name: str, wanted: State, decide: Callable[[Promise], bool | None], as_json: bool) -> None:
    screen = session.screen()
    with session.store(acts=True) as vega:
        name = lookup.promise_name(vega.runtime, name)
        promise = vega.promise(name)
        waiters = causes.count_waiters(vega.runtime.database, promise.id)
        try:
            has_decided = decide(promise)
        except EncodeError as error:
            session.fail(str(error))
        earlier = lookup.snapshots(vega.runtime, [promise.id], brief=True) if has_decided is False else []
    state = earlier[0].state if earlier else wanted
    if as_json:
        screen.json({"id": promise.id, "name": name, "decided": has_decided, "state": state})
    elif has_decided is None:  # Django's `call_command`, inside `atomic()`
        screen.say(f"staged: the promise {name} is {_DECIDED[state]} with the commit, unless it is decided by then.")
    elif not has_decided:
        screen.say(f"too-late: the promise {name} had already been {_DECIDED[state]}. Nothing has changed.")
    else:
        waited = f"{phrases.counted(waiters, 'task')} waited for it" if waiters else "Nothing waits for it yet"
        screen.say(f"{_DECIDED[state]}: the promise {name}. {waited}.")
        if waiters and not vega.runtime.has_broker:
            screen.note("With no app there is no broker: a worker will take what is now ready from the database.")
