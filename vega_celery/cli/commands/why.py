"""`vega why`."""

import click

from vega_celery.cli import session
from vega_celery.inspection import lookup
from vega_celery.inspection.why import explain


@click.command()
@click.argument("task", metavar="ID")
@session.json_option
def why(task: str, as_json: bool) -> None:
    """Say what a task waits for or what ended it, down to the first cause."""
    screen = session.screen()
    with session.store() as vega:
        explanation = explain(vega.runtime, lookup.full_id(vega.runtime, task))
    if as_json:
        screen.json({"id": explanation.chain[0], "why": str(explanation), "chain": explanation.chain})
    else:
        screen.say(str(explanation))
