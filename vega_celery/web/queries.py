"""The filters in a page's address."""

from dataclasses import replace
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from vega_celery.calls import finding
from vega_celery.inspection import parsing
from vega_celery.lifecycle.filters import Filter

_TEXTS = {"q": "search", **{name: name for name in ("name", "label", "key", "queue", "error", "group", "parent")}}
_AGES = ("since", "older_than")
_FLAGS = ("roots", "held", "unresolved")
_NAMES = (*_TEXTS, "state", *_AGES, *_FLAGS, "all")
_OF_ANY_DEPTH = ("all", "q", "name", "label", "key", "error", "group", "parent", "held")


def of(request: Request) -> dict[str, str]:
    """Every filter's text, which is empty if it is not set."""
    given = {name: request.query_params.get(name, "") for name in _NAMES}
    return {name: text.strip() if name in ("q", "name", "error", "group") else text for name, text in given.items()}


def filter_of(query: dict[str, str]) -> Filter:
    try:
        given: dict[str, Any] = {name: query[parameter] or None for parameter, name in _TEXTS.items()}
        given |= {name: parsing.duration(query[name]) for name in _AGES if query[name]}
        given |= {name: query[name] not in ("", "0") for name in _FLAGS}
        return finding.filter_of({**given, "state": parsing.states(query["state"]) if query["state"] else None})
    except ValueError as error:
        raise HTTPException(400, str(error)) from None


def filter_of_runs(query: dict[str, str]) -> Filter:
    """The list has only roots, unless a filter looks for a task that may be anywhere in a tree."""
    wanted = filter_of(query)
    return wanted if any(query[name] for name in _OF_ANY_DEPTH) else replace(wanted, roots=True)


def number(name: str, text: str) -> int | None:
    if text and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise HTTPException(400, f"{name} must be a whole number")
    return int(text) if text else None
