"""`vega cancel`, `vega clear` and `vega resume`. Each calls the method of the same name."""

from functools import partial

import click

from vega_celery.cli import session
from vega_celery.inspection import impact, lookup, phrases
from vega_celery.runtime import checks

_OUTCOMES = {
    "cancelled": "cancelled: {task}, and whatever was unfinished below it.",
    "requested": "requested: {task} is running, and stops when it next checks its signal.",
    "too-late": "too-late: {task} had already ended ({state}). Whatever was unfinished below it is cancelled.",
}


@click.command()
@click.argument("task", metavar="ID")
@session.json_option
def cancel(task: str, as_json: bool) -> None:
    """Cancel a task and everything below it."""
    screen = session.screen()
    with session.store(acts=True) as vega:
        handle = vega.handle(lookup.full_id(vega.runtime, task))
        undoing = 0 if as_json else impact.of_cancel(vega.runtime, handle.id).undoing
        outcome = handle.cancel()
        if as_json:
            screen.json({"id": handle.id, "outcome": outcome})
            return
        for snapshot in lookup.snapshots(vega.runtime, [handle.id], brief=True):
            screen.say(_OUTCOMES[outcome].format(task=f"{snapshot.name} {snapshot.id}", state=snapshot.state))
        if undoing:
            screen.say(f"The undos of {phrases.counted(undoing, 'workflow')} will run.")


@click.command()
@click.argument("queue", callback=session.parsed_by(partial(checks.identifier, "it")))
@session.json_option
def clear(queue: str, as_json: bool) -> None:
    """Cancel every task of a queue that has not started."""
    screen = session.screen()
    with session.store(acts=True) as vega:
        cleared = vega.clear(queue)
    if as_json:
        screen.json({"queue": queue, "cleared": cleared})
    else:
        screen.say(f"Cancelled {phrases.counted(cleared, 'waiting task')} in the queue {queue}.")


@click.command()
@click.argument("task", metavar="ID")
@click.option("--repeat", metavar="CALL", multiple=True, help="Make this call of a held workflow, which is in doubt.")
@click.option("--reuse", metavar="CALL", multiple=True, help="Keep what an earlier attempt did for this call in doubt.")
@session.json_option
def resume(task: str, repeat: tuple[str, ...], reuse: tuple[str, ...], as_json: bool) -> None:
    """Run a failed or cancelled task again, reusing what succeeded.

    A workflow that is held gets no new run, and is replayed.
    """
    screen = session.screen()
    with session.store(acts=True) as vega:
        earlier = vega.handle(lookup.full_id(vega.runtime, task))
        run = earlier.resume(repeat=repeat, reuse=reuse)
    if as_json:
        screen.json({"id": run.id, "resumed_from": earlier.id})
        return
    was_held = run.id == earlier.id or repeat or reuse
    screen.say(f"Replaying {run.id}, which was held." if was_held else f"Resumed as {run.id}")
    if not vega.runtime.has_broker:
        screen.note("With no app there is no broker: a worker will take the run from the database.")
