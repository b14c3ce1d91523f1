"""The cells of a task's line. A state is always a word and a mark, never a colour alone."""

from datetime import datetime

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from vega_celery.cli.screen import Screen, text
from vega_celery.inspection import phrases
from vega_celery.inspection.records import CallName, Entry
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


def progress_bar(screen: Screen, as_json: bool) -> Progress:
    """Draws nothing unless the output is text for a terminal."""
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(*columns, console=screen.console, transient=True, disable=as_json or not screen.is_live)


def colour(state: State | None) -> str:
    return "" if state is None else _COLOURS[state]


def state(task: Snapshot | Entry) -> Text:
    word = Text(task.state.value, colour(task.state))
    if isinstance(task, Entry):
        return word
    return Text.assemble(word, held(task.is_held), (" (resumed)" if task.is_resumed else "", "dim"))


def held(is_held: bool) -> Text:
    return Text(" (held)" if is_held else "", colour(State.ERROR))


def mark(screen: Screen, task: Snapshot | Entry) -> Text:
    return Text(screen.drawn(phrases.MARKS[task.state]), colour(task.state))


def title(screen: Screen, name: str, label: str | None) -> Text:
    named = Text.assemble(text(name), text(f" {label[:_LONGEST_TITLE]}" if label else "", "bold"))
    return screen.cut(named, _LONGEST_TITLE)


def entry_title(screen: Screen, entry: Entry) -> Text:
    kind, name = phrases.entry_title(entry)
    return screen.cut(Text.assemble((kind, "dim"), text(f" {name}" if name else "")), _LONGEST_TITLE)


def took(task: Snapshot | Entry, now: datetime) -> Text:
    seconds = phrases.entry_took(task, now) if isinstance(task, Entry) else phrases.took(task, now)
    return Text("" if seconds is None else phrases.span(seconds))


def brief(screen: Screen, words: str, is_error: bool = False) -> Text:
    return screen.cut(text(words[: _LONGEST_DETAIL + 1], "red" if is_error else ""), _LONGEST_DETAIL)


def detail(screen: Screen, task: Snapshot, now: datetime, undoes: CallName | None = None) -> Text:
    """`phrases.detail`, after a progress bar if the task is under way and its progress is known."""
    words = brief(screen, phrases.detail(task, now, undoes), task.error is not None)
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
