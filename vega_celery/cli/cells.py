"""The cells of a task's line. A state is always a word and a mark, never a colour alone."""

from datetime import datetime

from rich.text import Text

from vega_celery.cli.screen import Screen, text
from vega_celery.inspection import phrases
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State

_COLOURS = {
    State.IDLE: "dim",
    State.PARKED_DEPS: "yellow",
    State.PARKED_COORDINATOR: "yellow",
    State.QUEUED: "",
    State.RUNNING: "cyan",
    State.CANCELLING: "magenta",
    State.SUCCESS: "green",
    State.ERROR: "bold red",
    State.CANCELLED: "magenta",
}
_BAR_WIDTH = 8
_LONGEST_TITLE = 200
_LONGEST_DETAIL = 300


def colour(state: State | None) -> str:
    return "" if state is None else _COLOURS[state]


def state(task: Snapshot) -> Text:
    return Text(task.state.value, colour(task.state))


def mark(screen: Screen, task: Snapshot) -> Text:
    return Text(screen.drawn(phrases.MARKS[task.state]), colour(task.state))


def title(screen: Screen, name: str, label: str | None) -> Text:
    named = Text.assemble(text(name), text(f" {label[:_LONGEST_TITLE]}" if label else "", "bold"))
    return screen.cut(named, _LONGEST_TITLE)


def took(task: Snapshot, now: datetime) -> Text:
    seconds = phrases.took(task, now)
    return Text("" if seconds is None else phrases.span(seconds))


def detail(screen: Screen, task: Snapshot, now: datetime) -> Text:
    """`phrases.detail`, after a progress bar if the task is under way and its progress is known."""
    words = text(phrases.detail(task, now)[: _LONGEST_DETAIL + 1], "" if task.error is None else "red")
    words = screen.cut(words, _LONGEST_DETAIL)
    share = phrases.share_done(task)
    if share is None or task.state.is_final or task.reason is not None:
        return words
    filled = int(share * _BAR_WIDTH)
    done = screen.drawn("━" * filled)
    remaining = screen.drawn("╌" * (_BAR_WIDTH - filled))
    return Text.assemble((done, "cyan"), (remaining, "dim"), " ", words)


def moment(at: datetime) -> str:
    """The date and time to the millisecond, in local time."""
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
