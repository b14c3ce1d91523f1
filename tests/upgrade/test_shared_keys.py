"""The released code and this one take turns on a key, though only one of them knows its floors."""

from contextlib import closing

import pytest

from tests.support import lines
from tests.upgrade import released
from vega_celery.store import floors


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_a_key_keeps_its_limit_and_its_order(bare, installed, monkeypatch):
    monkeypatch.setattr(floors, "_ONE_IN", 2)
    bare.vega.migrate()
    bare.modules[1:] = []
    with closing(released.Released(installed, bare, "caller")) as old:
        for limit in (1, 3):
            lines.assert_first_in_first_out(bare, limit, [lines.here, old.call], steps=150)
    assert len(bare.sql("SELECT key FROM vega_key_floors")) == 2
