"""`vega check` and `vega migrate`."""

import click

from vega_celery.cli import session
from vega_celery.inspection import phrases
from vega_celery.store.migrate import REVISION


@click.command()
@session.json_option
def check(as_json: bool) -> None:
    """List the store's broken invariants. Exits 1 on any."""
    screen = session.screen()
    with session.store() as vega:
        findings = vega.check()
    if as_json:
        screen.json(findings)
    elif findings:
        for finding in findings:
            screen.say(f"{finding} ({finding.rule})")
        screen.note(f"{phrases.counted(len(findings), 'problem')} in {vega.runtime.database}")
    else:
        screen.say(f"No problems in {vega.runtime.database}")
    if findings:
        click.get_current_context().exit(1)


@click.command()
@session.json_option
def migrate(as_json: bool) -> None:
    """Create the tables, or bring them up to date."""
    screen = session.screen()
    with session.store(creates=True) as vega:
        vega.migrate()
    database = vega.runtime.database
    if as_json:
        screen.json({"database": str(database), "schema": database.schema, "revision": REVISION})
    else:
        screen.say(f"The tables are up to date in {database}" + f", schema {database.schema}" * bool(database.schema))
