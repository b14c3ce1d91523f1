"""What this process has seen of its store. What has worked once is expected to work again."""

from dataclasses import dataclass


@dataclass
class Contact:
    has_logged_in: bool = False
    could_write: bool = False
    silences: int = 0  # how often its connections have gone silent
    slow_at: float = float("-inf")  # when `patience` was last needed, by the monotonic clock
    patience: int = 1  # how many times the usual wait is allowed to work that is repeated soon after `slow_at`
