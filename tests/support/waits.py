"""Tests wait on conditions, never for a length of time."""

import time

PATIENCE = 40
"""Seconds after which a wait is a failure. It measures nothing."""


def until(condition, what=None, patience=PATIENCE):
    """Returns the condition's value once it is true. `what` is a text, or a function that gives one."""
    give_up, pause = time.monotonic() + patience, 0.005
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"gave up waiting for {what() if callable(what) else what or condition}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.1)
    return value


def reaches(handle, *states):
    """The handle's snapshot once it is in one of the states. Fails at once if it ends in another."""

    def look():
        snapshot = handle.snapshot()
        assert snapshot.state in states or not snapshot.state.is_final, f"{snapshot} never reached {states}"
        return snapshot if snapshot.state in states else None

    return until(look, lambda: f"{states}: it is {handle.snapshot()}")


def path(handle):
    """The states that the task has entered, in order."""
    return [str(event.state) for event in handle.events() if event.state is not None]
