"""A real worker with no server, for the demo and the walk-throughs: SQLite is both the store and the broker."""

from __future__ import annotations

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
from celery import Celery

from vega_celery.app.vega import Vega
from vega_celery.cli import trees
from vega_celery.cli.screen import Screen
from vega_celery.handles.handle import Handle
from vega_celery.inspection import folding, lookup
from vega_celery.runtime import waiting
from vega_celery.runtime.core import runtime_of

STORE = "vega.sqlite3"
_LOG = "worker.log"
_CONFIG = "sandbox_config"
_TIMEOUT_SECONDS = 60


class SandboxError(Exception):
    pass


class Worker:
    """The worker's processes, which are one process group."""

    def __init__(self, app: Celery[Any], folder: Path, module: str | None) -> None:
        self.folder = folder
        self._arguments = (app, folder, module)
        self._process: BaseProcess | None = None

    def start(self) -> None:
        """Starts a new worker in place of one that was killed, and waits until it is ready."""
        log = self.folder / _LOG
        offset = log.stat().st_size
        process = multiprocessing.get_context("fork").Process(target=_serve, args=self._arguments)
        process.start()
        self._process = process
        _await_ready(process, log, offset)

    def kill(self) -> None:
        """Sends SIGKILL to all its processes, as `kill -9` does."""
        if self._process is not None:
            _stop(self._process)
            self._process = None


@contextmanager
def worker(
    app: Celery[Any],
    concurrency: int = 5,
    folder: Path | None = None,
    module: str | None = None,
    lease_seconds: float | None = None,
) -> Iterator[Worker]:
    """Points an unused app at files in a temporary folder, and runs a worker for as long as the block lasts.

    The worker is a fork of this process or, given the app's `module`, a `celery worker` command.
    """
    # These variables would outrank the settings below, and send the examples to somebody's real broker.
    for name in [name for name in os.environ if name.startswith(("CELERY_", "VEGA_"))]:
        del os.environ[name]
    with ExitStack() as stack:
        folder = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vega-")))
        folder = _prepare(folder)
        conf = {
            "vega_database_url": f"sqlite:///{folder / STORE}",
            "broker_url": f"sqlite:///{folder / 'broker.sqlite3'}",
            "broker_transport": "vega_celery.sqlite_broker:Transport",
            "worker_concurrency": concurrency,
            "worker_proc_alive_timeout": _TIMEOUT_SECONDS,
            "worker_lost_wait": 0.2,
        }
        if lease_seconds is not None:
            conf["vega_lease_seconds"] = lease_seconds
        app.conf.update(conf)
        vega: Vega = app.vega  # type: ignore[attr-defined]
        vega.migrate()
        stack.callback(vega.runtime.database.close)
        if module is not None:
            (folder / f"{_CONFIG}.py").write_text("".join(f"{name} = {value!a}\n" for name, value in conf.items()))
        running = Worker(app, folder, module)
        stack.callback(running.kill)
        # These signals raise SystemExit, so that they too unwind this block and leave no temporary folder behind.
        for number in _ending_signals():
            original = signal.signal(number, lambda received, _: sys.exit(128 + received))
            stack.callback(signal.signal, number, original)
        running.start()
        yield running


def until(condition: Callable[[], object]) -> None:
    """Waits until the condition is true, or raises Celery's `TimeoutError`."""
    waiting.until(lambda: condition() or None, _TIMEOUT_SECONDS)


def show(handle: Handle[Any]) -> None:
    """Waits until the task and all below it have stopped, and draws them as `vega tree` does."""
    runtime = runtime_of(handle.app)
    screen = Screen()

    def tree_if_stopped() -> folding.FoldedNode | None:
        tree = folding.load(runtime, handle.id)
        return tree if folding.has_stopped(runtime, tree) else None

    top = waiting.until(tree_if_stopped, _TIMEOUT_SECONDS)
    screen.lines(trees.draw(screen, trees.Frame([top], lookup.now(runtime))))


def _ending_signals() -> tuple[int, ...]:
    return signal.SIGTERM, signal.SIGHUP  # no constant, since Windows imports this file and has no SIGHUP


def _prepare(folder: Path) -> Path:
    """Creates the folder, which must be new or empty, with an empty log. Returns its absolute path."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise SandboxError(f"{folder} is not empty: name a new folder")
        (folder / _LOG).touch()
    except OSError as error:
        raise SandboxError(f"cannot use the folder {folder}: {error.strerror}") from None
    return folder.resolve()


def _serve(app: Celery[Any], folder: Path, module: str | None) -> None:
    """Runs in the forked process, as the leader of a new process group, with its output in the log."""
    os.setsid()
    for number in _ending_signals():
        signal.signal(number, signal.SIG_DFL)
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
    """Kills this process group when the parent ends, since a parent that is killed outright cannot run `_stop`."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(os.getpid(), signal.SIGKILL)


def _await_ready(process: BaseProcess, log: Path, offset: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while " ready." not in (logged := log.read_bytes()[offset:].decode(errors="replace")):
        if not process.is_alive() or time.monotonic() > deadline:
            raise SandboxError(f"the worker did not start. Its log ends:\n{logged[-2000:]}")
        time.sleep(0.02)


def _stop(process: BaseProcess) -> None:
    """Kills the worker's process group. The worker holds nothing of value, so it gets no warm shutdown."""
    # The group's leader goes first, or it could still fork.
    process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)  # type: ignore[arg-type]
    process.join()
