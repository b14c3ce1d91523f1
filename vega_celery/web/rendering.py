"""Fills the templates. Every value is escaped, for HTML and against control codes and direction overrides."""

import re
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse

from vega_celery.inspection import phrases, previews
from vega_celery.inspection.lookup import shortened
from vega_celery.inspection.plain import escaped
from vega_celery.lifecycle.states import State

_FITS_A_PATH = re.compile(r"\w[\w.:@-]*", re.ASCII)
_LONGEST_BLOCK = 20_000


class Links:
    """Addresses under the path at which the dashboard is mounted."""

    def __init__(self, request: Request) -> None:
        self.base = quote(request.scope.get("root_path", "").rstrip("/"))

    def runs(self, **query: object) -> str:
        return self.to("", **query)

    def to(self, page: str, /, **query: object) -> str:
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self.base}/{page}?{given}" if given else f"{self.base}/{page}"

    def task(self, task_id: str, page: str = "tasks") -> str:
        """Browsers and proxies rewrite paths with slashes and dots, so such an id goes in the query."""
        tail = task_id if _FITS_A_PATH.fullmatch(task_id) else f"?{urlencode({'id': task_id})}"
        return f"{self.base}/{page}/{tail}"


def page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(
        _templates.get_template(template).render({"links": Links(request), "query": None, **values}), status
    )


def _as_text(value: object) -> object:
    """Jinja calls this on every value that a template prints, before it escapes the value for HTML."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else escaped(str(value))


def _exact(text: str) -> Markup:
    """For a form's value, which must come back as it is."""
    return Markup("".join(char if char.isprintable() else f"&#{ord(char)};" for char in escape(text)))


def _cut(text: object, most: int = 200) -> str:
    whole = str(text)
    return whole if len(whole) <= most else f"{whole[:most]}…"


def _block(text: str) -> Markup:
    """Escapes text but keeps its line breaks. A long text loses its middle."""
    if (left_out := len(text) - _LONGEST_BLOCK) > 0:
        half = _LONGEST_BLOCK // 2
        text = f"{text[:half]}\n({left_out:,} more characters: `vega show --json` has them)\n{text[-half:]}"
    return Markup("\n").join(escaped(line.expandtabs()) for line in text.rstrip().split("\n"))


def _moment(at: datetime) -> str:
    return at.strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]


_templates = Environment(
    loader=PackageLoader("vega_celery.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(phrases=phrases, previews=previews, states=list(State))
_templates.filters.update(
    cut=_cut, shortened=shortened, exact=_exact, block=_block, moment=_moment, number="{:,}".format, span=phrases.span
)
