"""What a running body sees of itself."""

from typing import Any

from vega_celery.runtime.cancel_signal import Signal


class Context:
    """Outside a tracked task, a context is inert: it has no id, its signal never aborts, and progress is dropped."""

    id: str | None = None
    attempt: int = 1

    def __init__(self) -> None:
        self.signal = Signal()

    @property
    def meta(self) -> Any:
        return None

    def progress(
        self, done: float | None, total: float | None = None, message: str | None = None, **extra: Any
    ) -> None:
        """Shows on the snapshot within a moment. Call it as often as you like."""
