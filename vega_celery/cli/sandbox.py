"""A real worker with no server, for the demo and the walk-throughs: SQLite is both the store and the broker."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import billiard

from vega_celery.cli import trees
from vega_celery.cli.screen import Screen
from vega_celery.handles.handle import Handle
from vega_celery.inspection import folding, lookup
from vega_celery.runtime import waiting
from vega_celery.runtime.core import runtime_of

STORE = "vega.sqlite3"
_LOG = "worker.log"
_CONFIG = "sandbox_config"
_PATIENCE = 60


class SandboxError(Exception):
    pass


@contextmanager
def worker(app: Any, concurrency: int = 5, folder: Path | None = None, module: str | None = None) -> Iterator[Path]:
    """Points an unused app at files in a temporary folder, and runs a worker for as long as the block lasts.

    The worker is a fork of this process, or with the app's `module`, a `celery worker` command.
    """
    # These would outrank the settings below, and send the examples to somebody's real broker.
    for name in [name for name in os.environ if name.startswith(("CELERY_", "VEGA_"))]:
        del os.environ[name]
    with ExitStack() as stack:
        folder = _prepare(folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vega-"))))
        conf = {
            "vega_database_url": f"sqlite:///{folder / STORE}",
            "broker_url": f"sqlite:///{folder / 'broker.sqlite3'}",
            "broker_transport": "vega_celery.sqlite_broker:Transport",
            "worker_concurrency": concurrency,
            "worker_proc_alive_timeout": _PATIENCE,
            "worker_lost_wait": 0.2,
        }
        app.conf.update(conf)
        app.vega.migrate()
        stack.callback(app.vega.runtime.database.close)
        if module is not None:
            (folder / f"{_CONFIG}.py").write_text("".join(f"{name} = {value!a}\n" for name, value in conf.items()))
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(app, folder, module))
        process.start()
        stack.callback(_stop, process)
        # A polite kill then unwinds this block too, and leaves no folder behind.
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        _await_ready(process, folder / _LOG)
        yield folder


def until(condition: Callable[[], object]) -> None:
    waiting.until(lambda: condition() or None, _PATIENCE)


def show(handle: Handle[Any]) -> None:
    """Waits until the task and all below it have stopped, and draws them as `vega tree` does."""
    runtime, screen = runtime_of(handle.app), Screen()
    top = waiting.until(
        lambda: it if folding.has_stopped(runtime, it := folding.load(runtime, handle.id)) else None, _PATIENCE
    )
    screen.lines(trees.draw(screen, ([top], lookup.now(runtime))))


def _prepare(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise SandboxError(f"{folder} is not empty: name a new folder")
        (folder / _LOG).touch()
    except OSError as error:
        raise SandboxError(f"cannot use the folder {folder}: {error.strerror}") from None
    return folder.resolve()


def _serve(app: Any, folder: Path, module: str | None) -> None:
    os.setsid()
    log = os.open(folder / _LOG, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if module is None:
        # A spawned pool process would import the script again, and so start a worker of its own.
        billiard.set_start_method("fork", force=True)
        app.Worker(loglevel="INFO", without_mingle=True, without_gossip=True, without_heartbeat=True).start()
    else:
        command = [sys.executable, "-m", "celery", "-A", module, "--config", _CONFIG, "worker", "--loglevel", "INFO"]
        alone = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        os.environ.pop("DJANGO_SETTINGS_MODULE", None)
        subprocess.run([*command, *alone], cwd=folder, stdin=subprocess.DEVNULL)


def _die_with_parent() -> None:
    """For a parent that was killed outright, and so could stop nothing."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)


def _await_ready(process: BaseProcess, log: Path) -> None:
    give_up = time.monotonic() + _PATIENCE
    while " ready." not in (said := log.read_text(errors="replace")):
        if not process.is_alive() or time.monotonic() > give_up:
            raise SandboxError(f"the worker did not start. Its log ends:\n{said[-2000:]}")
        time.sleep(0.02)


def _stop(process: BaseProcess) -> None:
    """The worker holds nothing of value, so it gets no warm shutdown. The leader goes first, or it could still fork."""
    process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
    process.join()
