"""`vega cancel`, `vega clear` and `vega resume`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import click

from vega_celery.calls import acting
from vega_celery.cli import bulk, filters, session
from vega_celery.inspection import lookup, phrases, previews
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.filters import Filter
from vega_celery.runtime import checks

_OUTCOMES = {
    "cancelled": "cancelled: {task}, and whatever was unfinished below it.",
    "requested": "requested: {task} is running, and stops when it next checks its signal.",
    "too-late": "too-late: {task} had already ended ({state}). Whatever was unfinished below it is cancelled.",
}
_id_argument = click.argument("task", metavar="[ID]", required=False)
_yes_option = click.option("-y", "--yes", is_flag=True, help="With filters: do not ask first.")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Say what it would do, and change nothing.")


@click.command()
@_id_argument
@filters.options
@_yes_option
@_dry_run_option
@session.json_option
def cancel(task: str | None, yes: bool, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Cancel a task, or all that match, and everything below."""
    wanted = _filter_unless_id(task, given)
    if task is None:
        bulk.run(bulk.CANCEL, wanted, yes, dry_run, as_json)
        return
    screen = session.screen()
    with session.store(acts=True) as vega:
        handle = vega.handle(lookup.full_id(vega.runtime, task))
        if as_json and not dry_run:
            screen.json({"id": handle.id, "outcome": handle.cancel()})
            return
        found = acting.preview_cancel(vega.runtime, handle.id)
        if dry_run:
            how_many = previews.amount(len(found.cancelled), "task", found.is_whole)
            _print_preview(handle.id, found, [f"This would cancel {how_many}.", *previews.of_cancel(found)], as_json)
            return
        outcome = handle.cancel()
        for snapshot in lookup.snapshots(vega.runtime, [handle.id], brief=True):
            screen.say(_OUTCOMES[outcome].format(task=f"{snapshot.name} {snapshot.id}", state=snapshot.state))
    for sentence in previews.of_cancel(replace(found, cancelled={}, running=set(), failed={})):
        screen.say(sentence)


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
@_id_argument
@click.option("--repeat", metavar="CALL", multiple=True, help="Make this call of a held workflow, which is in doubt.")
@click.option("--reuse", metavar="CALL", multiple=True, help="Keep what an earlier attempt did for this call in doubt.")
@filters.options
@_yes_option
@_dry_run_option
@session.json_option
def resume(
    task: str | None,
    repeat: tuple[str, ...],
    reuse: tuple[str, ...],
    yes: bool,
    dry_run: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Run a failed or cancelled task again, or all that match, reusing what succeeded.

    What is held gets no new run: a workflow is replayed, and a task is sent again.
    """
    wanted = _filter_unless_id(task, given)
    if (repeat or reuse) and (task is None or dry_run):
        raise click.UsageError("--repeat and --reuse go with an ID, and not with --dry-run")
    if task is None:
        bulk.run(bulk.RESUME, wanted, yes, dry_run, as_json)
        return
    screen = session.screen()
    with session.store(acts=True) as vega:
        task_id = lookup.full_id(vega.runtime, task)
        try:
            if dry_run:
                found = acting.preview_resume(vega.runtime, task_id)
                no_run = ["This would start no new run: the task is held and would go on, or has been resumed."]
                _print_preview(task_id, found, no_run if found is None else list(previews.of_resume(found)), as_json)
                return
            run_id = acting.resume(vega.runtime, task_id, checks.rulings(repeat, reuse))
        except NotResumable as refusal:
            session.fail(f"{refusal}. Try `vega resume {refusal.instead}`" if refusal.instead else str(refusal))
        if as_json:
            screen.json({"id": run_id, "resumed_from": task_id})
            return
        if run_id == task_id or repeat or reuse:
            going_on = "Replaying" if vega.handle(run_id).snapshot().is_workflow else "Sending again"
            screen.say(f"{going_on} {run_id}, which was held.")
        else:
            screen.say(f"Resumed as {run_id}")
    if not vega.runtime.has_broker:
        screen.note("With no app there is no broker: a worker will take the run from the database.")


def _filter_unless_id(task: str | None, given: Mapping[str, Any]) -> Filter:
    wanted = filters.of(given)
    if (task is None) == (wanted == Filter()):
        raise click.UsageError("give either an ID or filters")
    return wanted


def _print_preview(task_id: str, found: object, sentences: list[str], as_json: bool) -> None:
    screen = session.screen()
    if as_json:
        screen.json({"id": task_id, "dry_run": found})
    else:
        for sentence in sentences:
            screen.say(sentence)
