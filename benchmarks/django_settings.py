"""With these settings, Celery connects its receivers for Django."""

from sqlalchemy import make_url

from benchmarks import systems

_url = make_url(systems.DATABASE)
_address = {"NAME": _url.database, "USER": _url.username, "HOST": _url.host, "PORT": _url.port}
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", **_address}}
