"""What the `sent_at` of a task or a parcel means.

The column is empty while no message is wanted: the row is not queued, is not due, or travels in a parcel. Otherwise
it is one of the values below, or the time at which the message was handed to the broker. For a message that the broker
hides, or that is ahead of its throttle, it is the time from which the task can begin. The values are stored, and
statements rely on their order.
"""

PAUSED = -1.0
"""Of a parcel: it has no message, and its branches are parked, until its queue is unpaused."""

IN_OUTBOX = 0.0
"""The message is yet to be sent."""

PASSED_OVER = 0.5
"""The message came to a worker that does not know its task. Code for schema 0001 takes it for a lost message."""

EARLIEST_SEND = 1.0
"""From here up, the value is a time."""

NEVER_RESEND = 1e300
"""The message was sent where a worker may run it untracked, so it must never be taken for lost."""


def has_left_outbox(sent_at: float | None) -> bool:
    return sent_at is not None and sent_at > IN_OUTBOX
