"""A soft time limit strikes anywhere, and libraries wrap it as an error of their own. It belongs to the body."""

from celery.exceptions import SoftTimeLimitExceeded


def reraise(error: BaseException) -> None:
    """Call before an error is handled. `__context__` is not followed: it may be a limit that the body has caught."""
    cause: object = error
    while isinstance(cause, BaseException):
        if isinstance(cause, SoftTimeLimitExceeded):
            raise cause from None
        cause = cause.__cause__ or next(iter(cause.args), None)
