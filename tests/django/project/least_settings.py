"""A project that makes no Vega."""

import json
import os

INSTALLED_APPS = ["vega_celery.django"]
DATABASES = json.loads(os.environ["SHOP_SETTINGS"])["DATABASES"]
