"""How many more tasks with a fair key may be sent to a queue's broker."""

from collections import Counter

from vega_celery.store import workers
from vega_celery.store.database import Database, Transaction
from vega_celery.store.flow import lines, passes
from vega_celery.store.unit_of_work import UnitOfWork

# Both are for each process that serves the queue.
_IN_THE_BROKER = 3
_FOR_ONE_KEY = 5  # one more than Celery prefetches by default, so busy workers cannot have all of a key's


class Places:
    """A message that is stuck, as in a worker's memory behind a slow task, counts only against its own key."""

    def __init__(self, transaction: Transaction, queue: str) -> None:
        self.processes = processes = workers.processes(transaction, queue)
        found = passes.fair(transaction, queue)
        # With no worker, one message is enough to show that the queue has work.
        self.free = max(_IN_THE_BROKER * processes, 1) - sum(key.unclaimed - key.stuck for key in found)
        self._most_for_one_key = max(_FOR_ONE_KEY * processes, 1)
        self._unclaimed = Counter({key.fair_key: key.unclaimed for key in found})

    @property
    def full_keys(self) -> list[str]:
        return [key for key, unclaimed in self._unclaimed.items() if unclaimed >= self._most_for_one_key]

    def has_one_for(self, fair_key: str) -> bool:
        return self.free > 0 and self._unclaimed[fair_key] < self._most_for_one_key

    def take(self, fair_key: str) -> bool:
        if has_one := self.has_one_for(fair_key):
            self.free -= 1
            self._unclaimed[fair_key] += 1
        return has_one


def is_worth_a_release(database: Database, queue: str) -> bool:
    """A look that takes no lock, so that a large fleet does not queue up for releases that do little or nothing."""

    def look(transaction: Transaction) -> bool:
        places = Places(transaction, queue)
        if places.free < max(places.processes // 2, 1):
            return False
        return not places.full_keys or bool(lines.next_turns(UnitOfWork(transaction), queue, 1, but=places.full_keys))

    return database.look(look)
