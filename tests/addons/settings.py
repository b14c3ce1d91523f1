import json
import os

SECRET_KEY = "only for tests"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

# The add-on's own.
globals().update(json.loads(os.environ["ADDON_SETTINGS"]))
