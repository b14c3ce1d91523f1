"""The isolated store that a user's test runs in."""

from vega_celery.store.temporary import temporary_database


class IsolatedStore:
    """While an instance is `active`, its database is the store of every Vega in the process."""

    active: "IsolatedStore | None" = None

    def __init__(self) -> None:
        self.database = temporary_database(self)
