"""Reads the address of a database. Opens nothing."""

import os
import re
from urllib.parse import quote, unquote, urlsplit

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from vega_celery.lifecycle.errors import SetupError

# A URL with several hosts. The groups: the scheme and the login, the list of hosts, and the rest.
_HOSTS = re.compile(r"(postgres[\w+]*://(?:[^:/@]*(?::[^@]*)?@)?)([^/?@]*,[^/?@]*)((?:[/?].*)?)", re.DOTALL)
# One address in the list. The groups: an IPv6 address in brackets, or any other host, and the port.
_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::(\d*))?")
_YES = ("1", "t", "true", "y", "yes", "on")


def parse(given: object) -> URL:
    """A URL that means the same in any folder, and that names its driver."""
    try:
        url = _with_hosts_apart(given) if isinstance(given, str) else make_url(given)  # type: ignore[arg-type]
    except (ArgumentError, ValueError):
        # The text is not repeated, since it may hold a password.
        raise SetupError(
            "the database must be a URL such as postgresql://host/name or sqlite:///file.sqlite3, or an engine"
        ) from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    check(url)
    return _pinned(url) if url.get_backend_name() == "sqlite" else _with_a_port_each(url)


def check(url: URL) -> None:
    """Raises `SetupError` for a database, driver or option that the store cannot work with."""
    backend, _, driver = url.drivername.partition("+")
    if backend not in ("postgresql", "sqlite"):
        raise SetupError(f"unsupported database {backend!r}: vega-celery runs on PostgreSQL and SQLite")
    if driver not in ("", "psycopg", "psycopg2", "pysqlite"):
        raise SetupError(f"unsupported driver {driver!r}: use postgresql:// (psycopg) or sqlite:///")
    if "@" in (url.host or ""):
        # Every message would show the rest of the password, as the host's name.
        raise SetupError("the database URL has more than one @: write those in the password as %40")
    if backend == "sqlite":
        if file_of(url) in ("", ":memory:") or url.query.get("mode") == "memory" or url.query.get("vfs") == "memdb":
            raise SetupError("an in-memory SQLite database cannot be shared with workers: name a file")
        for option in ("nolock", "immutable"):
            if _is_on(url, option):
                raise SetupError(f"SQLite's {option} turns off the locks that workers rely on: take it out of the URL")


def shown(url: URL) -> str:
    """The URL without its passwords, for messages."""
    return url.difference_update_query(["password", "sslpassword"]).render_as_string()


def file_of(url: URL) -> str:
    """The path of a SQLite database."""
    name = url.database or ""
    if not _is_uri(url):
        return name
    path = unquote(urlsplit(name).path)
    return path.removeprefix("/") if os.name == "nt" and path[2:3] == ":" else path


def _is_on(url: URL, option: str) -> bool:
    return str(url.query.get(option)).lower() in _YES


def _is_uri(url: URL) -> bool:
    return _is_on(url, "uri") and (url.database or "").startswith("file:")


def _pinned(url: URL) -> URL:
    """The SQLite URL with an absolute path."""
    path = os.path.abspath(os.path.expanduser(file_of(url)))
    if not _is_uri(url):
        return url.set(database=path).difference_update_query(["uri"])
    # Connections that share a cache fail at once where others wait for a lock.
    return url.set(database=f"file:{quote(path)}").difference_update_query(["cache"])


def _with_hosts_apart(text: str) -> URL:
    """Parses the URL. SQLAlchemy reads libpq's `one:5432,two:5433` only from the query, so it is moved there."""
    if (several := _HOSTS.fullmatch(text)) is None:
        return make_url(text)
    hosts, ports = [], []
    for address in several[2].split(","):
        if (parts := _HOST.fullmatch(address)) is None:
            raise ValueError
        hosts.append(unquote(parts[1] or parts[2] or ""))
        ports.append(parts[3] or "")
    listed = {"host": ",".join(hosts)}
    if any(ports):
        listed["port"] = ",".join(ports)
    return make_url(several[1] + several[3]).update_query_dict(listed)


def _with_a_port_each(url: URL) -> URL:
    """Repeats a single port for each host. libpq takes one port for all hosts, and SQLAlchemy does not."""
    hosts, port = url.query.get("host"), url.query.get("port")
    if isinstance(hosts, str) and isinstance(port, str) and "," not in port:
        return url.update_query_dict({"port": ",".join([port] * len(hosts.split(",")))})
    return url
