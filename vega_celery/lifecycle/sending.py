"""What the `sent_at` of a task or a parcel means.

It is empty while no message is wanted: the row is not queued, is not due, or travels in a parcel. Otherwise it is one
of the values below, or the time at which the message was handed to the broker. They are stored, and their order is
relied on.
"""

IN_OUTBOX = 0.0
"""The message is yet to be sent."""

PASSED_OVER = 0.5
"""It came to a worker that does not know its task. To code for schema 0001 it is a lost message."""

EARLIEST_SEND = 1.0
"""From here up, the value is a time."""

NEVER_RESEND = 1e300
"""It was sent where a worker that does not track it may run it, so it must never be taken for lost."""


def has_left_outbox(sent_at: float | None) -> bool:
    return sent_at is not None and sent_at > IN_OUTBOX
