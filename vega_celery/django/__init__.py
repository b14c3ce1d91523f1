"""Add `vega_celery.django` to `INSTALLED_APPS`."""
