"""Lets a soft time limit reach the body. It can be raised anywhere, and libraries wrap it in their own errors."""

from celery.exceptions import SoftTimeLimitExceeded


def reraise(error: BaseException) -> None:
    """Raises the soft time limit that `error` is or wraps, if any. Call this before handling an error.

    `__context__` is not followed, since it may be a limit that the body has already caught.
    """
    cause: object = error
    while isinstance(cause, BaseException):
        if isinstance(cause, SoftTimeLimitExceeded):
            raise cause from None
        cause = cause.__cause__ or next(iter(cause.args), None)
