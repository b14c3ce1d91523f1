"""Decides which branches are claimed together, which otherwise depends on the machine's speed."""

from collections import OrderedDict

from vega_celery.worker import carrying


class _Largest(OrderedDict):
    def get(self, *_):
        return 1000


def claim_whole_parcels():
    carrying._sizes = _Largest()
