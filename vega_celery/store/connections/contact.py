"""How far this process has got with its store. What has worked once is expected to work again."""

from dataclasses import dataclass


@dataclass
class Contact:
    has_logged_in: bool = False
    could_write: bool = False
    silences: int = 0  # how often its connections have gone silent
    slow_at: float = float("-inf")  # when `patience` was last needed, by the monotonic clock
    patience: int = 1  # for work that is repeated at once, in multiples of the usual
