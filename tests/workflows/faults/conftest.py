"""`site` here has a worker that tests may kill."""

import pytest

from tests.faults.conftest import _fleet, fleet, site

__all__ = ["_fleet", "fleet", "site"]

pytest.register_assert_rewrite("tests.workflows.faults.runs")
