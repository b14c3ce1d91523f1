"""Handles Celery's `revoke` control command in a worker."""

from typing import Any

from celery import platforms
from celery.utils.functional import maybe_list
from celery.worker import state
from celery.worker.control import Panel

from vega_celery.calls import revoking
from vega_celery.worker import main_process


def install() -> None:
    """Celery has no signal for a revoke that arrives, so its control command is wrapped."""
    commands: Any = Panel.data
    original = commands["revoke"]
    if hasattr(original, "is_vegas"):
        return

    def revoke(panel: Any, task_id: Any, vega: bool = False, **options: Any) -> Any:
        """`vega` is true for a revoke that only announces a cancel. Any other revoke has yet to be stored."""
        ids = revoking.ids_in(maybe_list(task_id))
        main = main_process.find(panel.app)
        if main is None:
            return original(panel, task_id, **options)
        if not vega:
            main.deferred_writes.revoke(list(ids))
            if options.get("terminate"):
                main.deferred_writes.terminate(ids, platforms.signals.signum(options.get("signal") or "TERM"))
            return original(panel, task_id, **options)
        # The cancel is in the store already, and only the row knows what the result backend is to say.
        main.deliveries.wake_bodies(ids)
        state.revoked.update(ids)
        return {"ok": f"tasks {ids} flagged as revoked"}

    revoke.is_vegas = True  # type: ignore[attr-defined]
    commands["revoke"] = revoke
