"""What unwinds a workflow's stack. Neither is an `Exception`, so that handlers and autoretry let them through."""

from vega_celery.lifecycle.errors import ReplayMismatch
from vega_celery.lifecycle.workflows import Call


class Parked(BaseException):
    """The workflow waits, and leaves its worker."""

    def __init__(self, call: Call) -> None:
        super().__init__("the workflow parks")
        self.call = call


class Held(BaseException):
    """The workflow cannot go on from its record."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.error = ReplayMismatch(message)
