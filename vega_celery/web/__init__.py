"""The dashboard as an ASGI app, and the metrics as a Prometheus collector."""

from importlib.util import find_spec

if missing := [name for name in ("jinja2", "prometheus_client", "starlette", "uvicorn") if find_spec(name) is None]:
    raise ImportError(f"the dashboard and the metrics need {missing[0]}: install the extra, vega-celery[web]")

from vega_celery.web.metrics import Collector
from vega_celery.web.server import dashboard

__all__ = ["Collector", "dashboard"]
