"""The released code, installed from git, and processes that import it in place of the checkout's."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.waits import until
from tests.support.workers import kill_group

COMMIT = "666021b"
CHECKOUT = Path(__file__).parents[2]


def install(folder):
    """It needs the checkout's history, so a shallow clone will not do."""
    commit = _run("git", "-C", CHECKOUT, "rev-parse", "--verify", f"{COMMIT}^{{commit}}").strip()
    uv = shutil.which("uv", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if uv:
        installer = [uv, "pip", "install", "--compile-bytecode", "--python", sys.executable]
    else:
        installer = [sys.executable, "-m", "pip", "install"]
    _run(*installer, "--no-deps", "--target", folder, f"vega-celery @ git+{CHECKOUT.as_uri()}@{commit}")
    return folder


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Released:
    """A process of the released code on the site's store and broker. It is a caller until it is told to `serve`."""

    def __init__(self, installed, site, name):
        self._name, self._log = name, site.folder / f"{name}.log"
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.upgrade.released_main"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=site.folder,
                env={**os.environ, "PYTHONPATH": f"{installed}{os.pathsep}{CHECKOUT}", "C_FORCE_ROOT": "1"},
                start_new_session=True,
            )
        self._send((installed, site.folder, site.modules[1:], site.conf))

    def call(self, function, *args):
        """Runs a module-level function there, and returns its value."""
        self._send((function, args))
        try:
            failure, value = pickle.load(self._process.stdout)
        except EOFError:
            raise AssertionError(f"the released code exited:\n{self.logs()}") from None
        assert failure is None, failure
        return value

    def serve(self, *arguments):
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        self._send((None, ["worker", "--hostname", f"{self._name}@test", "--loglevel", "INFO", *quiet, *arguments]))

        def is_ready():
            assert self._process.poll() is None, self.logs()
            return " ready." in self.logs()

        until(is_ready, lambda: f"the released worker to start:\n{self.logs()}")

    def logs(self):
        return self._log.read_text(errors="replace")

    def close(self):
        kill_group(self._process)

    def _send(self, value):
        pickle.dump(value, self._process.stdin)
        self._process.stdin.flush()
