"""What an error from the broker means for the message that was being sent."""

import struct
from enum import Enum, auto
from typing import Any

from amqp import exceptions as amqp
from kombu import Connection
from kombu.exceptions import EncodeError, OperationalError

_BASIC_PUBLISH = (60, 40)  # AMQP's class and method ids
_SQS_REFUSAL_CODES = ("InvalidParameterValue", "InvalidMessageContents", "MissingParameter")
_SQS_OUTAGE_CODE_PARTS = ("Throttl", "Token", "RequestLimit", "RequestExpired", "Timeout")


class Meaning(Enum):
    OUTAGE = auto()  # no message can be sent now
    REFUSAL = auto()  # this message can never be sent
    # This message may be sent later, and other messages now: its queue is full, missing or closed to this user.
    SETBACK = auto()


def of(error: BaseException, connection: Connection) -> Meaning:
    error = reason(error)
    if isinstance(error, EncodeError | TypeError | ValueError | struct.error | amqp.FrameSyntaxError):
        return Meaning.REFUSAL
    if isinstance(error, amqp.ChannelError) and connection.transport.driver_type == "amqp":
        is_publish = getattr(error, "method_sig", None) == _BASIC_PUBLISH
        if isinstance(error, amqp.ContentTooLarge) or (is_publish and isinstance(error, amqp.PreconditionFailed)):
            return Meaning.REFUSAL
        return Meaning.SETBACK
    if isinstance(response := getattr(error, "response", None), dict):
        return _of_sqs(response)
    outage_errors: tuple[type[BaseException], ...] = (
        OperationalError,
        OSError,
        *connection.connection_errors,
        *connection.channel_errors,
    )
    return Meaning.OUTAGE if isinstance(error, outage_errors) else Meaning.SETBACK


def reason(error: BaseException) -> BaseException:
    """The transport's own error, which kombu wraps in `OperationalError` once it has given up retrying."""
    return error.__cause__ if isinstance(error, OperationalError) and error.__cause__ else error


def _of_sqs(response: dict[str, Any]) -> Meaning:
    """Judges by SQS's response, since botocore raises one class for every answer, and kombu does not list it."""
    code = str(response.get("Error", {}).get("Code"))
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if (status or 0) >= 500 or status == 429 or any(part in code for part in _SQS_OUTAGE_CODE_PARTS):
        return Meaning.OUTAGE
    return Meaning.REFUSAL if status == 413 or code.endswith(_SQS_REFUSAL_CODES) else Meaning.SETBACK
