"""`vega web`."""

import ipaddress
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
@click.option("--host", default=LOOPBACK, metavar="ADDRESS", help="Any but a loopback address needs a token.")
@click.option("--token", envvar="VEGA_WEB_TOKEN", help="The password to ask for. Prefer the variable VEGA_WEB_TOKEN.")
@click.option(
    "--allow-host", "names", multiple=True, metavar="NAME", help="Also answer under this name. Needs a token."
)
def web(port: int, host: str, token: str | None, names: tuple[str, ...]) -> None:
    """Serve the dashboard, and metrics at /metrics."""
    if token is None and (names or not _is_loopback(host)):
        exposed = ", ".join(names) or host or "every address"
        session.fail(f"refusing to serve {exposed} with no token: set VEGA_WEB_TOKEN")
    if token is not None and len(token) < _SHORTEST_TOKEN:
        session.fail(f"the token must have at least {_SHORTEST_TOKEN} characters")
    screen = session.screen()
    with session.store(acts=True) as vega, closing(listen(host, port)) as listener:
        serve(screen, vega, listener, token, [*names, host])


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
    screen: Screen, vega: Vega, listener: socket.socket, token: str | None = None, names: Sequence[str] = ()
) -> None:
    """Prints the dashboard's address, and serves it until Ctrl-C."""
    from vega_celery.web import server

    host, port = listener.getsockname()[:2]
    address = f"[{host}]" if ":" in host else host
    hint = "" if token is None else " Give the token as the password, under any name."
    with suppress(KeyboardInterrupt):
        screen.say(f"The dashboard is at http://{address}:{port}/ until Ctrl-C.{hint}")
        server.run(server.standalone(vega, token, names), listener)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
