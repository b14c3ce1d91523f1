"""`vega pause` and `vega unpause`. Each calls the method of the same name."""

from collections.abc import Iterable
from difflib import get_close_matches
from functools import partial

import click

from vega_celery.cli import session
from vega_celery.inspection import fleet
from vega_celery.runtime import checks

_queue_argument = click.argument("queue", callback=session.parsed_by(partial(checks.identifier, "it")))


@click.command()
@_queue_argument
@session.json_option
def pause(queue: str, as_json: bool) -> None:
    """Let no task of a queue begin, on any worker.

    Running tasks finish, and new ones are accepted and wait.
    """
    screen = session.screen()
    with session.store() as vega:
        has_changed = vega.pause(queue)
        served = fleet.served(fleet.workers(vega.runtime))
    if as_json:
        screen.json({"queue": queue, "changed": has_changed, "workers": served[queue]})
    elif has_changed:
        screen.say(f"Paused the queue {queue}. Running tasks finish, and no other begins.")
    else:
        screen.say(f"The queue {queue} was paused already. Nothing has changed.")
    if not served[queue]:
        screen.note(f"No live worker serves the queue {queue}.{_suggestion(queue, served)}")


@click.command()
@_queue_argument
@session.json_option
def unpause(queue: str, as_json: bool) -> None:
    """Let the tasks of a paused queue begin again."""
    screen = session.screen()
    with session.store(acts=True) as vega:
        has_changed = vega.unpause(queue)
        served = fleet.served(fleet.workers(vega.runtime))
        still_paused = vega.paused()
    if as_json:
        screen.json({"queue": queue, "changed": has_changed, "workers": served[queue]})
    elif not has_changed:
        screen.say(f"The queue {queue} was not paused. Nothing has changed.{_suggestion(queue, still_paused)}")
    else:
        screen.say(f"Unpaused the queue {queue}.")
        if not served[queue]:
            screen.note(f"No live worker serves the queue {queue}.")


def _suggestion(typed: str, names: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in names}
    close = get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
