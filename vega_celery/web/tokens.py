"""The token of `vega web`: a bearer token, a password, or a link that leaves a cookie."""

import base64
import hashlib
import secrets
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

_CHALLENGE = {"WWW-Authenticate": 'Basic realm="vega", charset="UTF-8"'}


class Token:
    def __init__(self, token: str, has_open_metrics: bool) -> None:
        self._token = token.encode(errors="surrogateescape")
        self._has_open_metrics = has_open_metrics
        # Every port of a host shares its cookies, so each token has a cookie of its own.
        self._cookie = "vega_" + hashlib.sha256(b"name " + self._token).hexdigest()[:8]
        self._proof = hashlib.sha256(b"proof " + self._token).hexdigest()

    def answer(self, request: Request) -> Response | None:
        """What to send in place of the page, or None if the request may go on."""
        if request.method == "GET" and self._is_token(request.query_params.get("token", "").encode()):
            # The token leaves the address, which people copy and pass on.
            url = request.url.remove_query_params("token")
            response = RedirectResponse("/" + url.path.lstrip("/\\") + (f"?{url.query}" if url.query else ""), 303)
            response.set_cookie(self._cookie, self._proof, httponly=True, secure=url.scheme == "https")
            return response
        has_cookie = secrets.compare_digest(request.cookies.get(self._cookie, "").encode(), self._proof.encode())
        is_open = self._has_open_metrics and request.scope["path"] == "/metrics"
        if is_open or has_cookie or self._is_token(_in_header(request)):
            return None
        return PlainTextResponse(
            "Open the link that `vega web` printed, or give the token as the password.\n", 401, _CHALLENGE
        )

    def _is_token(self, given: bytes) -> bool:
        return secrets.compare_digest(given, self._token)


def _in_header(request: Request) -> bytes:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode("latin-1") if scheme.lower() == "bearer" else b""
