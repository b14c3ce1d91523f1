from unittest import mock

import pytest

from tests.app.inline import bakery


@pytest.fixture
def log():
    """What the bakery's tasks did. Nothing may have reached its broker."""
    bakery.log.clear()
    with mock.patch("kombu.Producer.publish") as publish:
        yield bakery.log
    assert publish.call_args_list == []
