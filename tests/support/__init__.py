"""What tests import: `task` and `vega` of the site under test, the probe, and `until`."""

from tests.support import probe
from tests.support.current import app, task, vega
from tests.support.waits import PATIENCE, path, reaches, until

__all__ = ["PATIENCE", "app", "path", "probe", "reaches", "task", "until", "vega"]
