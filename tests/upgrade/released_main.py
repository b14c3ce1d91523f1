"""What runs in a process of the released code. Of `tests.support`, it may import only what uses public names."""

import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

import vega_celery
from tests.support.sites import Site


def _die_with_the_test(requests):
    os.read(requests.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main():
    requests, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(sys.stderr.fileno(), 1)
    installed, folder, modules, conf = pickle.load(requests)
    assert Path(vega_celery.__file__).is_relative_to(installed), f"{vega_celery.__file__} is not the released code"
    site = Site(folder, modules, conf)
    site.activate()
    gc.freeze()  # or each pool process's first full collection copies every page
    while True:
        function, args = pickle.load(requests)
        if function is None:
            threading.Thread(target=_die_with_the_test, args=[requests], daemon=True).start()
            site.app.worker_main(args)
            return
        try:
            answer = None, function(*args)
        except Exception:
            answer = traceback.format_exc(), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
