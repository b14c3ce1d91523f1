"""The page for an exception that a handler raised."""

import logging

from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from vega_celery.lifecycle.errors import NotResumable, SetupError, UnknownTask
from vega_celery.web import rendering

logger = logging.getLogger("vega_celery")


def problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, SQLAlchemyError | SetupError):
        # A driver's message may quote the database's address.
        logger.warning("The dashboard cannot use the database: %s", getattr(error, "orig", None) or error)
        status, message = 503, "The database cannot be used just now. The server's log has the cause."
    elif isinstance(error, UnknownTask):
        status, message = 404, str(error)
    elif isinstance(error, NotResumable):
        status, message = 409, str(error)
    else:
        status, message = 400, str(error)
    return rendering.page(request, "problem.html", status, message=message, code=status, store="")
