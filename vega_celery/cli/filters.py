"""The options by which commands find tasks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, TypeVar

import click

from vega_celery.calls import finding
from vega_celery.cli.session import parsed_by
from vega_celery.inspection import lookup, parsing
from vega_celery.lifecycle.filters import Filter
from vega_celery.runtime.core import Runtime

F = TypeVar("F", bound=Callable[..., Any])


def _text(name: str, *flags: str, metavar: str = "TEXT", help: str) -> Any:
    return click.option(*flags, f"--{name}", name, metavar=metavar, callback=parsed_by(_checked(name)), help=help)


def _age(*flags: str, help: str) -> Any:
    return click.option(*flags, metavar="AGE", callback=parsed_by(parsing.duration), help=help)


def _checked(name: str) -> Callable[[str], str]:
    """Checks the text at once, so that the error names its option."""

    def check(text: str) -> str:
        finding.filter_of({name: text})
        return text

    return check


_OPTIONS = [
    click.option(
        "-s",
        "--state",
        multiple=True,
        metavar="STATE",
        callback=parsed_by(parsing.states),
        help="One or more states, or parked, waiting, active, unfinished or finished.",
    ),
    _text("name", help="The task's name, with or without its module. * matches any text."),
    _text("label", help="The task's label. * matches any text."),
    _text("key", help="The task's key."),
    _text("queue", "-Q", help="The task's queue."),
    _text("error", help="Part of the error's type or message."),
    _text("group", metavar="GROUP", help="A group of `vega errors`."),
    _text("search", help="Part of the label, name, key or id."),
    _text("parent", metavar="ID", help="The children of the task with this id."),
    _age("--since", "--newer-than", help="Created or ended within this time, such as 90m."),
    _age("--older-than", help="Created before that, such as 7d."),
    click.option("--roots", is_flag=True, help="Only tasks with no parent."),
    click.option("--held", is_flag=True, help="Only workflows, and their tasks, that are held."),
    click.option(
        "--unresolved", is_flag=True, help="Only what is held, or failed or was cancelled and is not resumed."
    ),
]


def options(command: F) -> F:
    return reduce(lambda decorated, option: option(decorated), reversed(_OPTIONS), command)


def of(given: Mapping[str, Any]) -> Filter:
    """The filter that the `options` describe."""
    return finding.filter_of({**given, "state": [state for group in given["state"] for state in group] or None})


def with_full_ids(runtime: Runtime, wanted: Filter) -> Filter:
    """Commands print short ids, and so take them. Raises if the parent is unknown."""
    return wanted if wanted.parent is None else replace(wanted, parent=lookup.full_id(runtime, wanted.parent))
