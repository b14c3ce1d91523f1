"""Hypothesis drives the real store, as callers and workers would, and compares it with the model after each step."""

import pytest

from tests.machine import base, searching
from tests.machine.attempts import Attempts
from tests.machine.calls import SHORTEST_PARCEL, Calls
from tests.machine.parcels import Parcels
from tests.machine.reports import Reports
from tests.support import vega
from vega_celery.calls.joins import series
from vega_celery.store import floors, parcels, unit_of_work

CONF = {"vega_lease_seconds": base.HOUR}


class Machine(Calls, Attempts, Parcels, Reports):
    pass


@pytest.fixture
def store(bare, monkeypatch):
    monkeypatch.setattr(series, "_SHORTEST_SERIES", SHORTEST_PARCEL)
    monkeypatch.setattr(parcels, "_FIRST_PIECES", 1)
    monkeypatch.setattr(floors, "_ONE_IN", 2)
    bare.modules.append(base.__name__)
    bare.configure()
    vega.runtime.has_broker = False


@pytest.mark.parametrize(("budget", "examples"), [(unit_of_work.BUDGET, 14), (1, 6)], ids=["whole", "deferred"])
def test_the_store_agrees_with_the_model(store, monkeypatch, budget, examples):
    """With a budget of 1 a step defers all that it can, and no answer may change that its order does not decide."""
    monkeypatch.setattr(unit_of_work, "BUDGET", budget)
    searching.search(Machine, examples)
