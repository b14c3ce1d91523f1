"""One system in a process of its own: starts its workers, warms them, and runs the workloads that it is sent."""

import importlib
import json
import os
import signal
import subprocess
import sys


def main(name):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    system = importlib.import_module(f"benchmarks.systems.{name}")
    getattr(system, "prepare", lambda: None)()
    workers = [
        subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) for command in system.workers()
    ]
    try:
        for workload in ("join", "singles"):
            for _ in range(2 * hasattr(system, workload)):
                getattr(system, workload)(100)
        print("null", file=answers)
        for line in sys.stdin:
            workload, size = json.loads(line)
            print(json.dumps(getattr(system, workload)(size)), file=answers)
    finally:
        for worker in workers:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)
