"""Whether a process on this machine still runs."""

import os
from contextlib import suppress


def is_alive(pid: int) -> bool:
    if os.name == "nt":
        return True  # on Windows, signal 0 is a Ctrl-C
    with suppress(ChildProcessError, AttributeError):  # macOS has no `waitid` before Python 3.13
        # `os.kill` would call a dead child alive until the pool has reaped the child.
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
