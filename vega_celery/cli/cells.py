"""How a task looks in a line. A state is always a word and a mark, never a colour alone."""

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
_BAR = 8
_LONGEST_TITLE, _LONGEST_DETAIL = 200, 300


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
    words = text(phrases.detail(task, now)[: _LONGEST_DETAIL + 1], "" if task.error is None else "red")
    words = screen.cut(words, _LONGEST_DETAIL)
    share = phrases.share_done(task)
    if share is None or task.state.is_final or task.reason is not None:
        return words
    filled = int(share * _BAR)
    return Text.assemble((screen.drawn("━" * filled), "cyan"), (screen.drawn("╌" * (_BAR - filled)), "dim"), " ", words)


def moment(at: datetime) -> str:
    """In local time."""
    return at.astimezone().strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
