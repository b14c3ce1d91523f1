"""How many of a parcel's branches a process claims at once."""

import pytest

from vega_celery.worker.parcel.carrier import next_size


@pytest.mark.parametrize(
    ("size", "seconds", "expected"),
    [
        (1, 1e-4, 8),
        (200, 1e-4, 500),
        (500, 1e-6, 1000),
        (8, 0.009, 5),
        (1, 0.02, 4),
        (1, 0.051, 3),
        (3, 0.1, 2),
        (4, 0.13, 1),
        (4, 60, 1),
    ],
)
def test_a_batch_fits_the_time_that_its_branches_take(size, seconds, expected):
    assert next_size(size, size, seconds) == expected
