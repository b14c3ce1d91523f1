"""`vega demo`."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from vega_celery.cli import sandbox, session, trees
from vega_celery.cli.commands import web
from vega_celery.cli.screen import Screen
from vega_celery.handles.handle import Handle
from vega_celery.inspection import folding, lookup, phrases
from vega_celery.lifecycle.states import State
from vega_celery.runtime.core import Runtime

_FRAME_SECONDS = 0.08
_TIMEOUT_SECONDS = 60
_CANCEL_AT_SHARE = 0.1
_RUNNING_AT_ONCE = 3
_LEASE_SECONDS = 2
_SUPPLIERS = ["mill", "dairy", "farm", "roastery"]


@click.command()
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Leave the database in this new folder, to try the other commands on.",
)
@click.option("--web", "with_web", is_flag=True, help="Then leave the dashboard up on these runs, until Ctrl-C.")
@web.port_option
def demo(keep: Path | None, with_web: bool, port: int) -> None:
    """Run an order, cancel a tree and kill a workflow, with no server."""
    from vega_celery.cli import shop

    screen = session.screen()
    listener = web.listen(web.LOOPBACK, port) if with_web else None
    screen.say("Starting a Celery worker, with SQLite as the store and the broker.", "dim")
    try:
        with sandbox.worker(shop.app, folder=keep, module=shop.__name__, lease_seconds=_LEASE_SECONDS) as worker:
            _play(screen)
            _kill_a_workflow(screen, worker)
            if listener is not None:
                screen.say()
                screen.say("The worker is still up, so you can resume the restock there, and cancel it again.")
                web.serve(screen, shop.vega, listener)
    except sandbox.SandboxError as error:
        raise click.ClickException(str(error)) from None
    screen.say()
    if keep is None:
        screen.say(
            "The worker is stopped. To explore these runs with the other commands: vega demo --keep FOLDER", "dim"
        )
    else:
        database = shlex.quote(str(worker.folder / sandbox.STORE))
        screen.say(f"The worker is stopped. Try: vega --database {database} tree", "dim")


def _play(screen: Screen) -> None:
    from vega_celery.cli import shop

    runtime = shop.vega.runtime
    screen.say()
    screen.say("1. An order: three branches run at once, and their join prints the invoice.", "bold")
    order = shop.fulfil.apply_async((42,), label="order 42")
    _show(screen, runtime, order, lambda top: folding.has_stopped(runtime, top))
    screen.say(f"fulfil held no worker while it waited, and gave {phrases.value(order.get(_TIMEOUT_SECONDS))}.")

    screen.say()
    screen.say("2. A restock that would take ten seconds, cancelled as it runs.", "bold")
    restock = shop.restock.delay()
    _show(screen, runtime, restock, _is_under_way)
    screen.say("One cancel() on the root:")
    restock.cancel()
    stopped = _show(screen, runtime, restock, lambda top: folding.has_stopped(runtime, top))
    cancelled = sum(node.snapshot.state is State.CANCELLED for _, node in stopped.walk())
    screen.say(f"{phrases.counted(cancelled, 'task')} cancelled. Nothing was killed: each body saw its signal.")


def _kill_a_workflow(screen: Screen, worker: sandbox.Worker) -> None:
    from vega_celery.cli import shop

    runtime = shop.vega.runtime
    screen.say()
    screen.say("3. A workflow that pays four suppliers, and loses its worker during the third.", "bold")
    payments = shop.pay_suppliers.delay(_SUPPLIERS, stalls_at=_SUPPLIERS[2])
    _show(screen, runtime, payments, lambda top: top.snapshot.state.is_final or top.snapshot.progress is not None)
    worker.kill()
    screen.say(
        f"kill -9 of the whole worker. A new one takes over once the lease has run out, {_LEASE_SECONDS} s here:"
    )
    worker.start()
    _show(screen, runtime, payments, lambda top: folding.has_stopped(runtime, top))
    attempts = payments.get(_TIMEOUT_SECONDS)
    before = " and ".join(name for name, attempt in attempts.items() if attempt == 1)
    after = " and ".join(name for name, attempt in attempts.items() if attempt > 1)
    screen.say(f"The first worker paid {before}. The second read that from the record, and paid {after}.")


def _is_under_way(top: folding.FoldedNode) -> bool:
    """Whether the restock is ready to be cancelled: enough of its tasks show progress, or it has already ended."""
    shares = [phrases.share_done(node.snapshot) or 0 for _, node in top.walk() if node.snapshot.progress]
    return top.snapshot.state.is_final or sum(share >= _CANCEL_AT_SHARE for share in shares) >= _RUNNING_AT_ONCE


def _show(
    screen: Screen, runtime: Runtime, handle: Handle[Any], is_done: Callable[[folding.FoldedNode], bool]
) -> folding.FoldedNode:
    """Polls the tree until `is_done`, and returns it. A terminal gets every frame, any other output the last."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    latest: trees.Frame

    def read() -> trees.Frame:
        nonlocal latest
        if time.monotonic() > deadline:
            raise sandbox.SandboxError(
                f"the worker did not get there in {_TIMEOUT_SECONDS} s: --keep FOLDER keeps its log"
            )
        latest = trees.Frame([folding.load(runtime, handle.id)], lookup.now(runtime))
        return latest

    frames = trees.polled(read, lambda frame: is_done(frame.trees[0]), _FRAME_SECONDS)
    screen.say()
    if not screen.is_live:
        frames = iter(list(frames)[-1:])
    trees.watch(screen, frames)
    screen.say()
    return latest.trees[0]
