"""What the tests of resumed runs share."""

from tests.support import probe
from tests.support.waits import PATIENCE, until
from tests.workflows.bodies import at_rest, break_, do, effects, mend, undo
from vega_celery import current_context


def deployed():
    """What the code of the moment gives a call."""
    return [None, *probe.notes("deploy")][-1]


def failed_at_ship(site, start):
    break_("ship")
    handle = start()
    at_rest(site, handle)
    assert "ship is broken" in str(handle.snapshot().error)
    mend("ship")
    return handle


def outcome(run, **rulings):
    """The further effects of a held run, which must succeed under the rulings."""
    before = len(effects())
    run.resume(**rulings).get(PATIENCE)
    return effects()[before:]


def _allocate():
    do("allocate")
    return list(probe.notes("parcels")[-1])


def allocated():
    """The parcels, from a step that is undone, and so answers anew in each run."""
    return current_context().step(_allocate, undo=undo.si("allocate"))


def new_key():
    return current_context().step_id


def failed_again(site, run, parcels):
    """Resumes the run with other parcels. `ship` is still broken."""
    probe.note("parcels", parcels)
    run = run.resume()
    error = until(lambda: run.snapshot().error)
    assert str(error) == "ship is broken", error
    at_rest(site, run)
    return run
