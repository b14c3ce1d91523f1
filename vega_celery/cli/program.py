"""The group of commands, with an entry point for each of `vega`, `celery vega` and `manage.py vega`."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from celery import Celery

TARGET = "vega_celery.target"
"""Where a command finds its `Target` in `Context.meta`. `Context.obj` is Celery's."""

_MODULE_OF_COMMAND = {
    "tree": "tree",
    "ls": "ls",
    "show": "show",
    "events": "events",
    "logs": "logs",
    "timeline": "timeline",
    "why": "why",
    "errors": "errors",
    "flow": "flow",
    "cancel": "actions",
    "clear": "actions",
    "resume": "actions",
    "pause": "pausing",
    "unpause": "pausing",
    "resolve": "promises",
    "reject": "promises",
    "check": "upkeep",
    "prune": "upkeep",
    "migrate": "upkeep",
    "web": "web",
    "demo": "demo",
}
_HELP = """Inspect and steer the tasks that vega-celery tracks.

An ID may be any unique prefix of a task's id, or the name of a promise.
"""
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


@dataclass(frozen=True)
class Target:
    """The options before the command's name: where the tasks are, and whether to use colour."""

    app: Celery[Any] | str | None = None
    """A Celery app, or its name."""
    database: str | None = None
    schema: str | None = None
    no_color: bool = False


class Program(click.Group):
    """Imports a command's module only when click asks for the command."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_OF_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_OF_COMMAND:
            return None
        module = import_module(f"vega_celery.cli.commands.{_MODULE_OF_COMMAND[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


_database_option = click.option("--database", metavar="URL", help="Use this database with no app. Never unpickles.")
_schema_option = click.option(
    "--schema", metavar="NAME", help="The PostgreSQL schema of the tables, when there is no app."
)


def _set_target(
    ctx: click.Context, owner: click.Context, app: Celery[Any] | str | None, database: str | None, **others: Any
) -> None:
    """`owner` is the context that has the option -A. An app from the environment gives way to --database."""
    if database is not None and owner.get_parameter_source("app") is ParameterSource.COMMANDLINE:
        raise click.UsageError("give -A or --database, not both")
    ctx.meta[TARGET] = Target(app if database is None else None, database, **others)


@click.group("vega", cls=Program, help=_HELP, context_settings=_SETTINGS)
@click.option("-A", "--app", metavar="APP", envvar="CELERY_APP", help="The Celery app, as for `celery -A`.")
@_database_option
@_schema_option
@click.option("-C", "--no-color", is_flag=True, help="Plain text, as with NO_COLOR.")
@click.version_option(package_name="vega-celery", message="vega-celery %(version)s")
@click.pass_context
def main(ctx: click.Context, /, **options: Any) -> None:
    _set_target(ctx, ctx, **options)


@click.group("vega", cls=Program, help=_HELP, context_settings=_SETTINGS)
@_database_option
@_schema_option
@click.pass_context
def celery_command(ctx: click.Context, /, database: str | None, schema: str | None, **_preload_options: Any) -> None:
    celery_ctx = ctx.find_root()
    has_app = celery_ctx.params.get("app") or hasattr(ctx.obj.app, "vega")
    app = ctx.obj.app if has_app else None
    _set_target(ctx, celery_ctx, app, database, schema=schema, no_color=bool(ctx.obj.no_color))


def command_for(app: Celery[Any]) -> click.Group:
    """The same commands on a given app, for a program such as `manage.py`."""

    @click.group("vega", cls=Program, help=_HELP, context_settings=_SETTINGS)
    @click.pass_context
    def group(ctx: click.Context, /) -> None:
        ctx.meta[TARGET] = Target(app)

    return group
