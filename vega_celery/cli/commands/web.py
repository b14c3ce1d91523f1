"""`vega web`."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from contextlib import closing, suppress

import click

from vega_celery.app.vega import Vega
from vega_celery.cli import session
from vega_celery.cli.screen import Screen

LOOPBACK = "127.0.0.1"
_SHORTEST_TOKEN = 16

port_option = click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8765,
    metavar="N",
    help="The dashboard's port, or 0 for any that is free. Default: 8765.",
)


@click.command()
@port_option
@click.option("--host", default=LOOPBACK, metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")
@click.option(
    "--token", envvar="VEGA_WEB_TOKEN", help="The token to ask for, in place of a new one. Prefer VEGA_WEB_TOKEN."
)
@click.option("--no-token", is_flag=True, help="Let every user of this machine in. Only on a loopback address.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="Also answer under this name.")
def web(port: int, host: str, token: str | None, no_token: bool, names: tuple[str, ...]) -> None:
    """Serve the dashboard, and metrics at /metrics."""
    is_local = _is_loopback(host) and not names
    if no_token and not is_local:
        session.fail(f"refusing to serve {', '.join(names) or host or 'every address'} with no token")
    if no_token and token is not None:
        session.fail("--no-token goes with neither --token nor VEGA_WEB_TOKEN")
    if token is not None and len(token) < _SHORTEST_TOKEN:
        session.fail(f"the token must have at least {_SHORTEST_TOKEN} characters")
    screen = session.screen()
    with session.store(acts=True) as vega, closing(listen(host, port)) as listener:
        serve(screen, vega, listener, token, [*names, host], is_local, is_open=no_token)


def listen(host: str, port: int) -> socket.socket:
    """Opens the dashboard's socket. Fails in one line if the `web` extra is missing or the address is unusable."""
    try:
        import vega_celery.web  # noqa: F401
    except ImportError as error:
        session.fail(str(error))
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        session.fail(f"cannot listen on {host} port {port}: {cause}")


def serve(
    screen: Screen,
    vega: Vega,
    listener: socket.socket,
    token: str | None = None,
    names: Sequence[str] = (),
    is_local: bool = True,
    is_open: bool = False,
) -> None:
    """Prints the dashboard's address, and serves it until Ctrl-C. With no token it makes one, unless it `is_open`."""
    from vega_celery.web import server

    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    made = None if token or is_open else secrets.token_urlsafe(24)
    link = f"http://{f'[{host}]' if ':' in host else host}:{port}/" + (f"?token={made}" if made else "")
    hint = "" if token is None else " Give the token as the password, under any name."
    app = server.standalone(vega, token or made, names, is_local=is_local and token is None)
    with suppress(KeyboardInterrupt):
        screen.write([f"The dashboard is at {link} until Ctrl-C.{hint}\n"])  # a wrapped link could not be opened
        server.run(app, listener)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
