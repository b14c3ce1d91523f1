"""The store of a user's test."""

from vega_celery.store.temporary import temporary_database


class IsolatedStore:
    """While one is `active`, it is the store of every Vega in the process."""

    active: "IsolatedStore | None" = None

    def __init__(self) -> None:
        self.database = temporary_database(self)
