"""What runs in a test worker's process."""

import multiprocessing
import os
import signal
import sys
import threading

from tests.support.sites import Site


def _die_with_the_test():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def run_worker(folder, modules, conf, name, options, prelude):
    os.setsid()
    log = os.open(folder / f"{name}.log", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    threading.Thread(target=_die_with_the_test, daemon=True).start()
    os.environ["C_FORCE_ROOT"] = "1"
    site = Site(folder, modules, conf)
    site.activate()
    if prelude is not None:
        prelude()
    quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    site.app.worker_main(["worker", "--hostname", f"{name}@test", "--loglevel", "INFO", *quiet, *options])
