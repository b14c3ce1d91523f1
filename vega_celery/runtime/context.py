"""What a running body sees of itself."""

from typing import Any

from vega_celery.runtime.cancel_signal import Signal


class Context:
    """Outside a tracked task it is inert: no id, a signal that never aborts, and progress that goes nowhere."""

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
