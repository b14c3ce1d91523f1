from shop.celery import app, vega

__all__ = ["app", "vega"]
