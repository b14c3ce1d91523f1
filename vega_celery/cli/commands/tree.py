"""`vega tree`."""

from contextlib import suppress

import click

from vega_celery.calls import finding
from vega_celery.cli import session, trees
from vega_celery.cli.following import patiently
from vega_celery.cli.screen import Screen
from vega_celery.inspection import folding, lookup
from vega_celery.inspection.plain import tree_json
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.filters import Filter

_WATCH_SECONDS = 0.25


@click.command()
@click.argument("task", metavar="[ID]", required=False)
@click.option("-w", "--watch", is_flag=True, help="Keep drawing: until the tree has stopped, or with no ID for ever.")
@click.option("--all", "unfolded", is_flag=True, help="Fold nothing, however wide.")
@session.count_option("--depth", help="Fold what is more than N levels down.")
@session.count_option("-n", "--limit", least=1, default=5, help="How many recent trees. Default: 5.")
@session.json_option
def tree(task: str | None, watch: bool, unfolded: bool, depth: int | None, limit: int, as_json: bool) -> None:
    """Draw a task and all below it, or the recent trees.

    A wide join folds into counts, after its failures and stragglers.
    """
    screen = session.screen()
    with session.store() as vega:
        runtime = vega.runtime
        top_id = None if task is None else lookup.full_id(runtime, task)

        def load(task_id: str) -> folding.FoldedNode:
            return folding.load(runtime, task_id, brief=not as_json, fold=not unfolded, depth=depth)

        def read() -> trees.Frame:
            if top_id is not None:
                return trees.Frame([load(top_id)], lookup.now(runtime))
            recent = []
            for root in finding.search(runtime, Filter(roots=True)).newest(limit):
                with suppress(UnknownTask):  # the root was pruned since it was listed
                    recent.append(load(root.id))
            return trees.Frame(recent, lookup.now(runtime))

        def is_last(frame: trees.Frame) -> bool:
            return top_id is not None and patiently(screen, lambda: folding.has_stopped(runtime, frame.trees[0]))

        if watch:
            frames = trees.polled(lambda: patiently(screen, read), is_last, _WATCH_SECONDS)
            with suppress(KeyboardInterrupt):
                if as_json:
                    for frame in trees.changes(frames):
                        _print_json(screen, frame, as_list=top_id is None)
                else:
                    trees.watch(screen, frames)
        elif as_json:
            _print_json(screen, read(), as_list=top_id is None)
        elif lines := trees.draw(screen, read()):
            screen.lines(lines)
        else:
            screen.note("No tasks yet.")


def _print_json(screen: Screen, frame: trees.Frame, as_list: bool) -> None:
    objects = ", ".join("".join(tree_json(top)) for top in frame.trees)
    screen.write([f"[{objects}]" if as_list else objects, "\n"])
