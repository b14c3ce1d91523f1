"""The walk-throughs that wait for a killed worker's lease to run out."""

import re
import sys
from pathlib import Path

from tests.support.commands import child

ROOT = Path(__file__).parents[3]


def test_workflows_crash():
    with child(sys.executable, "workflows/crash.py", cwd=ROOT) as script:
        printed = script.ends()
    counts = [[int(it) for it in line.split()] for line in re.findall(r"^Times \w+ (.+)", printed, re.MULTILINE)]
    begun_at_kill, finished_at_kill, begun, finished = counts
    assert (begun_at_kill, finished_at_kill) == ([1] * 8 + [0] * 2, [1] * 7 + [0] * 3)
    assert (begun, finished) == ([1] * 7 + [2, 1, 1], [1] * 10)
    assert "with 1000 rows" in printed
