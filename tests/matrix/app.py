"""What `celery -A` loads in a worker of the matrix."""

import json
import os

from tests.support.sites import Site

site = Site(*json.loads(os.environ["VEGA_TEST_SITE"]))
site.activate()
app = site.app
