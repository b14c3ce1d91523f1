"""Decides which branches are claimed together, which otherwise depends on the machine's speed."""

from collections import OrderedDict

from vega_celery.worker.parcel import carrier


class _Largest(OrderedDict):
    def get(self, *_):
        return 1000


def claim_whole_parcels():
    carrier._sizes = _Largest()
