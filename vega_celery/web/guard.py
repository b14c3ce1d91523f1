"""Checks each request before it reaches a page: its host name, its authorisation, and for a POST its origin."""

import inspect
import ipaddress
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from urllib.parse import parse_qs

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vega_celery.web.tokens import Token

Authorize = Callable[[Request], bool | Awaitable[bool]]

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_COOKIE = "vega_csrf"
_FORM_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")
LONGEST_FIELD = 5000  # characters
_LONGEST_FORM = 65_536  # bytes: enough for that field, however it is encoded
_FORM = "vega.form"  # where the request's scope has the form, since the guard has read the body
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """ASGI middleware that refuses a request or passes it on, and adds the security headers to every response."""

    def __init__(
        self,
        app: ASGIApp,
        authorize: Authorize | None,
        knows_host: Callable[[str], bool] | None,
        token: Token | None = None,
    ) -> None:
        self._app = app
        self._authorize = authorize
        self._knows_host = knows_host
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = await self._refusal(Request(scope, receive)) if scope["type"] == "http" else None
        respond = refusal or self._app
        await respond(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        """The response that refuses the request, or None if the request may go on."""
        # DNS rebinding: another site could point its own name at this address, and would then count as the same origin.
        if self._knows_host is not None and not self._knows_host(request.headers.get("host", "")):
            return PlainTextResponse("The dashboard does not answer under this host name.\n", 400)
        if self._token is not None and (response := self._token.answer(request)):
            return response
        if self._authorize is not None:
            answer = await run_in_threadpool(self._authorize, request)
            is_allowed = await answer if inspect.isawaitable(answer) else answer
            if not is_allowed:
                return PlainTextResponse("Not authorised.\n", 403)
        if request.method not in ("GET", "HEAD") and not await _is_own_form(request):
            return PlainTextResponse("This did not come from the dashboard's form. Load the form again.\n", 403)
        return None


def host_check(names: Iterable[str], any_address: bool = False) -> Callable[[str], bool]:
    """A test of the `Host` header that accepts these names and, with `any_address`, every IP address."""
    known = {_host_name(name) or name.lower() for name in names} - {""}

    def knows_host(header: str) -> bool:
        name = _host_name(header)
        if any_address:
            with suppress(ValueError):
                return bool(ipaddress.ip_address(name))
        return name in known

    return knows_host


def form_token(request: Request) -> str:
    """The CSRF token, which a form and its cookie must both have. No process needs to remember the token."""
    token = request.cookies.get(_COOKIE, "")
    return token if _FORM_TOKEN.fullmatch(token) else secrets.token_urlsafe(32)


def form_field(request: Request, name: str) -> str:
    """A field of the form that was posted, or "" if it has none."""
    value: str = request.scope[_FORM].get(name, [""])[0]
    return value


def with_form_cookie(request: Request, response: Response, token: str) -> Response:
    response.set_cookie(_COOKIE, token, httponly=True, samesite="strict", secure=request.scope["scheme"] == "https")
    return response


def _host_name(header: str) -> str:
    """The name or address in a `Host` header, without the port. Empty if the header is malformed."""
    found = _HOST.fullmatch(header.lower())
    if found is None:
        return ""
    ipv6_address, name = found.groups()
    return ipv6_address or name


async def _is_own_form(request: Request) -> bool:
    """Whether the request comes from the dashboard's own origin, and carries the CSRF token of its cookie."""
    # Every port of a host shares its cookies, so the cookie alone would trust other local servers.
    site = request.headers.get("sec-fetch-site")
    origin = request.headers.get("origin")
    if site not in (None, "same-origin"):
        return False
    if site is None and origin is not None and origin.partition("://")[2] != request.headers.get("host"):
        return False
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > _LONGEST_FORM:
                return False
    except ClientDisconnect:
        return False
    request.scope[_FORM] = parse_qs(body.decode(errors="replace"))
    return secrets.compare_digest(form_field(request, "csrf").encode(), form_token(request).encode())
