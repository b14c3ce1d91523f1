"""The `vega_*` settings, read when first needed so that settings made after `Vega()` count."""

import logging
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from celery import Celery

from vega_celery.lifecycle.apps import Traits
from vega_celery.lifecycle.errors import SetupError
from vega_celery.runtime import checks
from vega_celery.store.connections.engines import Source

DEFAULT_DATABASE = "sqlite:///vega.sqlite3"


@dataclass(frozen=True)
class Settings:
    lease_seconds: float
    max_recoveries: int
    max_payload_bytes: int
    show_arguments: bool
    retention: float | None
    auto_migrate: bool
    schema: str | None
    track_sends: bool
    adopts: tuple[str, ...]
    log_level: int | None

    @classmethod
    def of(cls, app: "Celery[Any]") -> "Settings":
        if app.conf.task_protocol == 1:
            raise SetupError("vega-celery needs Celery's task_protocol 2")
        try:
            retention = setting(app, "retention")
            schema = setting(app, "schema")
            return cls(
                lease_seconds=checks.seconds("vega_lease_seconds", setting(app, "lease_seconds", 15), above_zero=True),
                max_recoveries=checks.count("vega_max_recoveries", setting(app, "max_recoveries", 3)),
                max_payload_bytes=checks.count(
                    "vega_max_payload_bytes", setting(app, "max_payload_bytes", 16 << 20), least=1
                ),
                show_arguments=checks.flag("vega_show_arguments", setting(app, "show_arguments", False)),
                retention=None if retention is None else checks.seconds("vega_retention", retention),
                auto_migrate=checks.flag("vega_auto_migrate", setting(app, "auto_migrate", True)),
                schema=checks.identifier("vega_schema", schema) if schema else None,
                track_sends=checks.flag("vega_track_sends", setting(app, "track_sends", True)),
                adopts=_app_ids(setting(app, "adopts", ())),
                log_level=_log_level(setting(app, "log_level")),
            )
        except (TypeError, ValueError) as error:
            raise SetupError(str(error)) from None


def _log_level(given: Any) -> int | None:
    level = logging.getLevelName(given.upper()) if isinstance(given, str) else given
    if level is None or (isinstance(level, int) and not isinstance(level, bool) and level >= 0):
        return level
    raise ValueError(
        f"vega_log_level must be a level's name such as 'INFO', its number, or None, not {checks.brief(given)}"
    )


def _app_ids(given: Any) -> tuple[str, ...]:
    ids = [given] if isinstance(given, str) else given
    if not isinstance(ids, list | tuple | set) or not all(map(_is_app_id, ids)):
        raise ValueError(
            f"vega_adopts must be a list of apps' ids, as `vega check` prints them, not {checks.brief(given)}"
        )
    return tuple(ids)


def _is_app_id(value: object) -> bool:
    return isinstance(value, str) and value.count(".") == len(Traits._fields) - 1


def setting(app: "Celery[Any]", name: str, default: Any = None) -> Any:
    """The value of `vega_NAME`, or else of `VEGA_NAME`, which is how Django's settings spell it."""
    for key in (f"vega_{name}", f"VEGA_{name.upper()}"):
        if (value := app.conf.get(key)) is not None:
            return value
    return default


def configured_database(app: "Celery[Any]") -> Source | None:
    return setting(app, "database_url") or os.environ.get("VEGA_DATABASE_URL") or None


def is_tracked_by_name(app: "Celery[Any]", name: str) -> bool:
    """Whether a pattern of `vega_track` matches the name, and no pattern that begins with `!` does."""
    if name.startswith(("celery.", "vega.")):
        return False
    matches = [pattern for pattern in track_patterns(app) if fnmatchcase(name, pattern.removeprefix("!"))]
    return bool(matches) and not any(pattern.startswith("!") for pattern in matches)


def track_patterns(app: "Celery[Any]") -> list[str]:
    given = setting(app, "track", ())
    patterns = [given] if isinstance(given, str) else given
    is_collection = isinstance(patterns, list | tuple | set | frozenset)
    if not is_collection or not all(isinstance(pattern, str) for pattern in patterns):
        raise SetupError(f"vega_track must be a list of names or patterns such as 'shop.*', not {checks.brief(given)}")
    return list(patterns)
