"""What every command uses: its store, its screen, common options, and failures reported in one line."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar

import click
from celery import Celery
from celery.app.utils import find_app
from sqlalchemy.exc import SQLAlchemyError

from vega_celery.app.vega import Vega
from vega_celery.cli.program import TARGET, Target
from vega_celery.cli.screen import Screen
from vega_celery.inspection import phrases
from vega_celery.inspection.plain import escaped
from vega_celery.lifecycle.errors import SetupError, VegaError
from vega_celery.runtime import checks
from vega_celery.runtime.settings import configured_database

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
arguments_option = click.option(
    "--arguments", "with_arguments", is_flag=True, help="Also the arguments, while they are stored."
)


def fail(message: str) -> NoReturn:
    raise click.ClickException(escaped(message)) from None


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that parses each value of an option. `parse` raises `ValueError` for bad text."""

    def callback(ctx: click.Context, option: click.Parameter, given: Any) -> Any:
        if isinstance(given, tuple):
            return [callback(ctx, option, value) for value in given]
        try:
            return None if given is None else parse(given)
        except ValueError as error:
            raise click.BadParameter(escaped(str(error))) from None

    return callback


def count_option(*names: str, least: int = 0, **options: Any) -> Callable[[F], F]:
    """An option that takes a whole number of `least` or more."""
    checked = parsed_by(lambda number: checks.count("it", number, least))
    return click.option(*names, type=int, metavar="N", callback=checked, **options)


def screen() -> Screen:
    return Screen(no_color=_target().no_color)


@contextmanager
def store(*, acts: bool = False, creates: bool = False) -> Iterator[Vega]:
    """The `Vega` that the command line names. An error of vega or of the database in the block fails the command.

    With `acts`, the app's tasks are loaded, since ending a task may call its errbacks.
    With `creates`, the database and its tables need not exist yet.
    """
    target = _target()
    with ExitStack() as stack:
        try:
            vega = _without_app(target) if target.app is None else _of_app(target, acts)
            database = vega.runtime.database
            if target.app is None:
                stack.callback(database.close)
            try:
                if not creates:
                    _require_store(vega, target)
                yield vega
            except SQLAlchemyError as error:
                fail(f"cannot use the database {database}: {cause_of(error)}")
        except VegaError as error:
            fail(str(error))


def cause_of(error: Exception) -> str:
    """The driver's own first line, without the statement."""
    return str(getattr(error, "orig", None) or error).strip().partition("\n")[0]


def _target() -> Target:
    target: Target = click.get_current_context().meta[TARGET]
    return target


def _require_store(vega: Vega, target: Target) -> None:
    try:
        vega.runtime.database.require_existing()
    except SetupError as error:
        if target.app is None and target.database is None and not configured_database(vega.app):
            fail(f"{error}: name an app with -A, or a database with --database")
        raise


def _without_app(target: Target) -> Vega:
    """A `Vega` with no broker. The message of a task that it releases waits in the outbox for a worker to send."""
    url = target.database
    if url is not None and "://" not in url and os.path.isfile(url):
        url = f"sqlite:///{url}"
    app: Celery[Any] = Celery("vega", set_as_current=False, fixups=[])
    app.conf.update(accept_content=["json"], result_accept_content=["json"], vega_schema=target.schema)
    vega = Vega(app, url)
    vega.runtime.has_broker = False
    return vega


def _of_app(target: Target, acts: bool) -> Vega:
    if target.schema is not None:
        raise click.UsageError("--schema goes with --database: an app has the setting vega_schema")
    try:
        app: Any = find_app(target.app) if isinstance(target.app, str) else target.app
        if acts or not hasattr(app, "vega"):
            app.loader.import_default_modules()
    except Exception as error:
        fail(f"cannot load the app {target.app!r}: {phrases.error(error)}")
    vega = getattr(app, "vega", None)
    if not isinstance(vega, Vega):
        fail(f"the app {app.main!r} has no Vega: create one with Vega(app)")
    return vega
