"""What an error of the broker means for the message that met it."""

import struct
from enum import Enum, auto
from typing import Any

from amqp import exceptions as amqp
from kombu.exceptions import EncodeError, OperationalError

_BASIC_PUBLISH = (60, 40)
_SQS_REFUSES = ("InvalidParameterValue", "InvalidMessageContents", "MissingParameter")
_SQS_PASSES = ("Throttl", "Token", "RequestLimit", "RequestExpired", "Timeout")


class Meaning(Enum):
    OUTAGE = auto()  # no message can be sent now
    REFUSAL = auto()  # this one never can
    SETBACK = auto()  # this one may later, and others now: its queue is full, missing or closed to this user


def of(error: BaseException, connection: Any) -> Meaning:
    error = reason(error)
    if isinstance(error, EncodeError | TypeError | ValueError | struct.error | amqp.FrameSyntaxError):
        return Meaning.REFUSAL
    if isinstance(error, amqp.ChannelError) and connection.transport.driver_type == "amqp":
        is_publish = getattr(error, "method_sig", None) == _BASIC_PUBLISH
        is_own = isinstance(error, amqp.ContentTooLarge) or (is_publish and isinstance(error, amqp.PreconditionFailed))
        return Meaning.REFUSAL if is_own else Meaning.SETBACK
    if isinstance(response := getattr(error, "response", None), dict):
        return _of_sqs(response)
    passing = (OperationalError, OSError, *connection.connection_errors, *connection.channel_errors)
    return Meaning.OUTAGE if isinstance(error, passing) else Meaning.SETBACK


def reason(error: BaseException) -> BaseException:
    """kombu wraps the transport's error once it has given up."""
    return error.__cause__ if isinstance(error, OperationalError) and error.__cause__ else error


def _of_sqs(response: dict[str, Any]) -> Meaning:
    """botocore raises one class, which kombu does not list, for every answer of the service."""
    code, status = (
        str(response.get("Error", {}).get("Code")),
        response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
    )
    if (status or 0) >= 500 or status == 429 or any(part in code for part in _SQS_PASSES):
        return Meaning.OUTAGE
    return Meaning.REFUSAL if status == 413 or code.endswith(_SQS_REFUSES) else Meaning.SETBACK
