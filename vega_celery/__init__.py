"""A durable lifecycle, tree cancellation and fenced joins for Celery, in SQL."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vega_celery.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Every `celery` command imports this package for its plug-in, so SQLAlchemy is loaded only on use."""
        public = import_module("vega_celery.public") if name[0].isupper() or name in _FUNCTIONS else None
        if not hasattr(public, name):
            raise AttributeError(f"module 'vega_celery' has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))

    _FUNCTIONS = ("__all__", "current_context", "shared_task", "shared_workflow")

    # Pickles that code for schema 0001 made name `Handle` by this path. They find it here.
    sys.modules["vega_celery.runtime.handle"] = sys.modules[__name__]
