"""Real workers as pytest-celery nodes, over subprocesses in place of containers."""

import multiprocessing
import os
import signal
from contextlib import suppress

import psutil
from pytest_celery import CeleryTestContainer, CeleryTestWorker

from tests.support.waits import PATIENCE, until
from tests.support.worker_main import run_worker

# Forking from a process that has done the imports starts a worker in a fifth of the time.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.support.preload"])


class Subprocess(CeleryTestContainer):
    def __init__(self, site, name, options, conf, prelude):
        self._name, self._log = name, site.folder / f"{name}.log"
        self._log.touch()
        arguments = (site.folder, site.modules[1:], conf, name, options, prelude)
        self.process = processes.Process(target=run_worker, args=arguments)
        self.process.start()

    name = id = property(lambda self: self._name)

    @property
    def status(self):
        return "running" if self.process.is_alive() else "exited"

    def ready(self):
        assert self.process.is_alive(), self.logs()
        return " ready." in self.logs()

    def logs(self):
        return self._log.read_text(errors="replace")

    def reload(self):
        pass

    def kill(self, signal=signal.SIGKILL):
        """Signals the worker and its pool."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal)

    def teardown(self):
        self.kill()
        self.process.kill()
        self.process.join()


def kill_group(process):
    """For a `Popen` with a session of its own, and any pool that it has."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


class Worker(CeleryTestWorker):
    def __init__(self, site, name, options, conf, prelude):
        super().__init__(Subprocess(site, name, options, conf, prelude), site.app)
        self.pid = self.container.process.pid

    def hostname(self):
        return f"{self.name()}@test"

    def wait_until_ready(self):
        until(self.ready, lambda: f"the worker to start:\n{self.logs()}")
        return self

    def logged(self, text):
        until(lambda: text in self.logs(), lambda: f"{text!r} in the log:\n{self.logs()}")

    def pool_pids(self):
        return [child.pid for child in psutil.Process(self.pid).children()]

    def kill(self):
        """SIGKILL, for the worker and its pool."""
        self.container.teardown()

    def freeze(self):
        self.container.kill(signal.SIGSTOP)

    def thaw(self):
        self.container.kill(signal.SIGCONT)

    def stop(self, wait=True):
        """A warm shutdown."""
        self.container.process.terminate()
        if wait:
            self.wait_for_exit()

    def wait_for_exit(self):
        self.container.process.join(PATIENCE)
        assert not self.container.process.is_alive(), self.logs()
