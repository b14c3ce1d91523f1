import json
import os

SECRET_KEY = "only for tests"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["vega_celery.django", "orders"]

CELERY_VEGA_AUTO_MIGRATE = False
CELERY_VEGA_MAX_PAYLOAD_BYTES = 5000
CELERY_VEGA_TRACK = ["orders.tasks.legacy"]
CELERY_WORKER_PROC_ALIVE_TIMEOUT = 30

# The database and the broker.
globals().update(json.loads(os.environ["SHOP_SETTINGS"]))
