"""Runs shop.py from a folder of its own, with callers and workers that are programs of their own."""

import json
import os
import shutil
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from tests.conftest import require
from tests.support import PATIENCE, servers, until
from tests.support.commands import VEGA, child

_CALLER = """
import json
from shop import *
handle = {call}
value = handle.get({patience})
print(json.dumps([value, [event.state for event in handle.events() if event.state is not None]]))
"""


def starting_with(folder, code):
    """The environment in which every Python runs `code` before anything else."""
    (folder := folder / "start-up").mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


class Shop:
    def __init__(self, folder, environment):
        self.folder, self._environment = folder, environment
        shutil.copy(Path(__file__).with_name("shop.py"), folder)

    @contextmanager
    def worker(self, *options):
        """Gives its process."""
        log = self.folder / "worker.log"
        log.write_text("")
        command = ["-m", "celery", "-A", "shop", "worker", "--without-mingle", "--loglevel", "INFO", "--logfile", log]
        with self._child(sys.executable, *command, *options) as worker:

            def is_ready():
                assert worker.process.poll() is None, worker.said() + log.read_text()
                return " ready." in log.read_text()

            try:
                until(is_ready, log.read_text)
                yield psutil.Process(worker.process.pid)
            finally:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(worker.process.pid).suspend()  # or it would replace its pool
                    for process in worker.descendants():
                        with suppress(psutil.NoSuchProcess):
                            process.kill()

    def call(self, call):
        """The value of the handle that the expression gives, and the states that it went through."""
        (self.folder / "runs").write_text("")
        try:
            return tuple(json.loads(self.python(_CALLER.format(call=call, patience=PATIENCE)).splitlines()[-1]))
        finally:
            print(self.runs(), (self.folder / "worker.log").read_text()[-6000:])  # shown if the test fails

    def runs(self):
        """The bodies that have run since the last call began."""
        return sorted((self.folder / "runs").read_text().splitlines())

    def python(self, code):
        with self._child(sys.executable, "-c", code) as program:
            return program.ends()

    def vega(self, *arguments):
        with self._child(*VEGA, "-A", "shop", *arguments) as program:
            return program.ends()

    def _child(self, *command):
        return child(*command, cwd=self.folder, C_FORCE_ROOT="1", **self._environment)


@contextmanager
def open_shop(request, folder, style, store, **environment):
    require("redis-server")
    with ExitStack() as stack:
        if store == "sqlite":
            url = f"sqlite:///{folder}/shop.sqlite3"
        else:
            databases = request.getfixturevalue("databases")
            stack.callback(databases.drop, url := databases.create())
            url = url.replace("postgresql:", "postgresql+psycopg:") if style == "engine" else url
        redis = stack.enter_context(closing(servers.Redis())).start()
        yield Shop(folder, {"SHOP_STYLE": style, "SHOP_DATABASE": url, "SHOP_REDIS": redis.url, **environment})
