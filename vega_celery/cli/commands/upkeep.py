"""`vega check`, `vega prune` and `vega migrate`."""

from contextlib import nullcontext

import click

from vega_celery.cli import cells, session
from vega_celery.inspection import parsing, phrases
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
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=session.parsed_by(parsing.duration),
    help="Tasks that ended longer ago than this, such as 7d.",
)
@click.option("--dry-run", is_flag=True, help="Count them, and delete nothing.")
@session.json_option
def prune(older_than: float, dry_run: bool, as_json: bool) -> None:
    """Delete old tasks that nothing unfinished needs.

    It is safe while workers run, and safe to interrupt.
    """
    screen = session.screen()
    bar = cells.progress_bar(screen, as_json)
    bar_task = bar.add_task("Pruning", total=None)

    def on_progress(looked_at: int, estimated_total: int, deleted: int) -> None:
        so_far = f"{deleted:,} {'to delete' if dry_run else 'deleted'}"
        bar.update(bar_task, completed=looked_at, total=max(estimated_total, looked_at), description=so_far)

    with session.store() as vega, nullcontext() if bar.disable else bar:
        deleted = vega.prune(older_than, dry_run=dry_run, on_progress=on_progress)
    if as_json:
        screen.json({"deleted": deleted, "dry_run": dry_run})
    else:
        screen.say(f"{'Would delete' if dry_run else 'Deleted'} {phrases.counted(deleted, 'task')}.")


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
        schema = f", schema {database.schema}" if database.schema else ""
        screen.say(f"The tables are up to date in {database}{schema}")
