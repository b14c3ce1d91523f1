"""Which branch a parcel's process was running, as the worker reads it after that process has died."""

from weakref import WeakValueDictionary

import pytest

from vega_celery.worker import shared_memory
from vega_celery.worker.parcel import status
from vega_celery.worker.parcel.status import ParcelStatus, reserve_slot
from vega_celery.worker.shared_memory import RUNNING_BRANCHES


@pytest.fixture(autouse=True)
def _a_new_worker(monkeypatch):
    shared_memory.create("status", has_processes=False)
    monkeypatch.setattr(status, "_owners", WeakValueDictionary())


class Request:
    def __init__(self, branch):
        self.status = ParcelStatus("status", reserve_slot(self))
        self.status.show_running(branch)


def test_no_number_of_later_parcels_hides_the_branch():
    dead = Request("culprit")
    for _ in range(3 * len(RUNNING_BRANCHES)):
        Request("another")
    assert dead.status.is_running("culprit")


def test_more_parcels_than_slots_share_one_and_blame_no_wrong_branch():
    requests = [Request(str(number)) for number in range(len(RUNNING_BRANCHES) + 1)]
    assert sum(it.status.is_running(str(number)) for number, it in enumerate(requests)) == len(RUNNING_BRANCHES)
