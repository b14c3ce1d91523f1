"""Runs the Django project in `project/`, each command in a process of its own."""

import json
import multiprocessing
import os
import signal
import sys
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

from sqlalchemy import make_url

from tests.support.waits import until
from tests.support.workers import processes

FOLDER = Path(__file__).with_name("project")


def on_postgres(url, **options):
    url = make_url(url)
    parts = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    return {"ENGINE": "django.db.backends.postgresql", "OPTIONS": options, **{k: v or "" for k, v in parts.items()}}


def on_sqlite(folder, **more):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / "shop.sqlite3"), **more}


class Project:
    def __init__(self, folder, database, hidden=(), **settings):
        """`hidden` names modules that are as if not installed."""
        self.folder, self.database, self._hidden = folder, database, hidden
        self.settings = {"DATABASES": {"default": database}, "CELERY_BROKER_URL": "memory://", **settings}
        self._started = 0

    def manage(self, *arguments, status=0):
        """The command's output."""
        return self._finish(*self._start(_manage, arguments), status)

    def scenario(self, name, module="live"):
        self._finish(*self._start(_scenario, (module, name)), 0)

    @contextmanager
    def worker(self):
        process, log = self._start(_worker, ["--concurrency", "2"])

        def is_ready():
            assert process.is_alive(), log.read_text()
            return " ready." in log.read_text()

        try:
            until(is_ready, log.read_text)
            yield log
        finally:
            _kill(process)

    def _start(self, target, argument):
        self._started += 1
        log = self.folder / f"{self._started}.log"
        log.touch()
        process = processes.Process(target=_enter, args=(log, self.settings, self._hidden, target, argument))
        process.start()
        return process, log

    def _finish(self, process, log, status):
        try:
            until(lambda: not process.is_alive(), log.read_text, patience=100)
        finally:
            _kill(process)
        assert process.exitcode == status, log.read_text()
        return log.read_text()


def _kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _enter(log, settings, hidden, target, argument):
    os.setsid()
    module = settings.get("MODULE", "shop.settings")
    file = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(file, stream.fileno())
    os.chdir(log.parent)
    sys.path.insert(0, str(FOLDER))
    sys.modules.update(dict.fromkeys(hidden))
    multiprocessing.set_start_method("fork", force=True)  # for `test --parallel`, as in a process started by hand
    os.environ.update(DJANGO_SETTINGS_MODULE=module, SHOP_SETTINGS=json.dumps(settings), C_FORCE_ROOT="1")
    target(argument)


def _manage(arguments):
    import_module("django.core.management").execute_from_command_line(["manage.py", *arguments])


def _scenario(place):
    module, name = place
    import_module("django").setup()
    getattr(import_module(f"orders.{module}"), name)()


def _worker(options):
    quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    import_module("shop").app.worker_main(["worker", "--loglevel", "INFO", *quiet, *options])
