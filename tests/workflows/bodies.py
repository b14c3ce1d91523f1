"""What the workflows in tests do: each effect is noted, in order, in the probe's record "effects"."""

from tests.support import probe
from tests.support.current import task
from tests.support.waits import until
from vega_celery import current_context


def effects():
    return probe.notes("effects")


def do(what, *given):
    """Notes the effect. It fails, with no effect, for as long as `what` is broken."""
    if len(probe.notes(f"break {what}")) > len(probe.notes(f"mend {what}")):
        probe.note("failures", what)
        raise ValueError(f"{what} is broken")
    probe.note("effects", what)
    return f"{what} {effects().count(what)}"


def keyed(what):
    """`do`, with the step's id noted under `what`."""
    probe.note(what, current_context().step_id)
    return do(what)


def break_(what):
    probe.note(f"break {what}")


def mend(what):
    probe.note(f"mend {what}")


@task
def work(what, *given):
    return do(what, *given)


@task
def undo(value):
    do(f"undo {value}")


def parked(handle, times=1):
    """Waits until the workflow has parked that often, and is parked."""

    def look():
        states = [str(event.state) for event in handle.events() if event.state is not None]
        assert not handle.ready(), handle.snapshot()
        return states.count("parked:deps") >= times and states[-1] == "parked:deps"

    until(look, lambda: f"park {times}: {handle.snapshot()}")


def held(handle):
    """The `ReplayMismatch` that holds the workflow."""

    def look():
        snapshot = handle.snapshot()
        assert not snapshot.state.is_final, snapshot
        return snapshot.error

    return until(look, lambda: f"it to be held: {handle.snapshot()}")


def at_rest(site, handle):
    """Waits until the workflow, its tree and its undos have ended."""
    owed = "SELECT id FROM vega_tasks WHERE root_id = :id AND compensates AND state IN ('error', 'cancelled')"

    def look():
        return not site.sql(owed, id=handle.id) and all(it.snapshot.state.is_final for it in handle.tree().walk())

    until(lambda: handle.ready() and look(), lambda: [it.snapshot for it in handle.tree().walk()])
