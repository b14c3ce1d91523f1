"""`vega logs`."""

import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress

import click
from rich.text import Text

from vega_celery.cli import cells, session
from vega_celery.cli.following import patiently
from vega_celery.cli.screen import Screen, text
from vega_celery.inspection import logs as task_logs
from vega_celery.inspection import lookup, phrases
from vega_celery.lifecycle.snapshots import LogLine
from vega_celery.runtime import waiting

_COLOURS = {"DEBUG": "dim", "WARNING": "yellow", "ERROR": "red", "CRITICAL": "bold red"}
_INDENT = "    "


@click.command()
@click.argument("task", metavar="ID")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the task ends.")
@session.json_option
def logs(task: str, follow: bool, as_json: bool) -> None:
    """Print what a task's body logged, by attempt.

    Workers keep it only under the setting vega_log_level. With --follow, --json prints one object a line.
    """
    screen = session.screen()
    ends_at_ctrl_c = suppress(KeyboardInterrupt) if follow else nullcontext()
    with session.store() as vega, ends_at_ctrl_c:
        runtime = vega.runtime
        task_id = lookup.full_id(runtime, task)
        follower = task_logs.Follower(runtime, task_id)
        previous = None
        for batch in _batches(screen, follower) if follow else [follower.read()]:
            if as_json and not follow:
                screen.json(batch)
            for line in batch:
                if not as_json:
                    screen.lines(_lines(screen, line, previous))
                elif follow:
                    screen.json(line, indent=None)
                previous = line
        if previous is None:
            for snapshot in lookup.snapshots(runtime, [task_id], brief=True):
                screen.note(task_logs.why_none(runtime, snapshot))


def _batches(screen: Screen, follower: task_logs.Follower) -> Iterator[list[LogLine]]:
    pauses = waiting.pauses()
    while True:
        may_grow = patiently(screen, follower.may_grow)
        if batch := patiently(screen, follower.read):
            yield batch
            pauses = waiting.pauses()
        if not may_grow:
            return
        time.sleep(next(pauses))


def _lines(screen: Screen, line: LogLine, previous: LogLine | None) -> Iterator[Text]:
    """A message's later lines are indented, so that none can pass for a line of its own. None is cut."""
    if previous is None or previous.attempt != line.attempt:
        yield Text(f"attempt {line.attempt}", "bold")
    if line.left_out:
        yield Text(f"{screen.drawn('…')} {phrases.counted(line.left_out, 'line')} left out", "dim")
    first, *rest = line.message.rstrip("\n").expandtabs().split("\n")
    at = cells.moment(line.at)
    level = text(line.level.ljust(7), _COLOURS.get(line.level, ""))
    yield Text("  ").join(
        [Text(at if screen.width is None else at[11:], "dim"), level, text(line.logger, "dim"), text(first)]
    )
    for later in rest:
        yield text(_INDENT + later)
