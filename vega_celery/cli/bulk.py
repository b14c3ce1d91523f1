"""`vega resume` and `vega cancel` with filters: say how many, ask, and then act on every match."""

import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import click

from vega_celery.calls.bulk import Cancels, Resumes, Sweep, Tally
from vega_celery.cli import cells, filters, session
from vega_celery.cli.screen import Screen
from vega_celery.inspection import phrases, previews
from vega_celery.inspection.plain import plain
from vega_celery.lifecycle.filters import Filter

_TRYING_SECONDS = 5  # before a question, the dry run goes on for this long, and the rest is only counted


class Action(NamedTuple):
    sweep: type[Sweep]
    verb: str
    done: str
    noun: str


RESUME = Action(Resumes, "resume", "Resumed", "run")
CANCEL = Action(Cancels, "cancel", "Cancelled", "task")


def run(action: Action, wanted: Filter, yes: bool, dry_run: bool, as_json: bool) -> None:
    screen = session.screen()
    say = screen.note if as_json else screen.say
    with session.store(acts=True) as vega:
        planned = action.sweep(vega.runtime, filters.with_full_ids(vega.runtime, wanted))
        trying = math.inf if dry_run else 0 if yes else _TRYING_SECONDS
        _with_bar(screen, as_json, planned, "Counting", partial(planned.preview, trying))
        how_many = phrases.counted(planned.tally.done, action.noun)
        matches = phrases.counted(planned.tally.matches, "task matches", "tasks match")
        say(f"{matches}. This would {action.verb} {how_many}.")
        for sentence in previews.of_sweep(planned):
            say(sentence)
        sweep = planned
        if planned.tally.done and not dry_run:
            if not yes and not _is_confirmed(f"{action.verb.capitalize()} {how_many}?"):
                session.fail("nothing has changed: answer yes, or pass --yes")
            sweep = action.sweep(vega.runtime, planned.wanted)
            try:
                _with_bar(screen, as_json, sweep, action.done, sweep.act)
            except KeyboardInterrupt:
                done = previews.amount(sweep.tally.done, action.noun, is_whole=False)
                session.fail(f"interrupted after {done}: run it again to go on")
            say(f"{action.done} {phrases.counted(sweep.tally.done, action.noun)}.")
            for sentence in previews.skipped(sweep.tally) if sweep.tally.skipped != planned.tally.skipped else ():
                say(sentence)
    if as_json:
        screen.json({**plain(sweep.tally), "dry_run": dry_run})


def _is_confirmed(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort:
        sys.stderr.write("\n")
        return False


def _with_bar(screen: Screen, as_json: bool, sweep: Sweep, words: str, work: Callable[..., object]) -> None:
    bar = cells.progress_bar(screen, as_json)
    bar_task = bar.add_task(words, total=sweep.tally.matches)

    def on_progress(looked_at: int, tally: Tally) -> None:
        bar.update(bar_task, completed=looked_at, description=f"{words} {tally.done:,}")

    with nullcontext() if bar.disable else bar:
        work(on_progress=on_progress)
