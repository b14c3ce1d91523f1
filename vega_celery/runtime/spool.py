"""Holds a join's branches between the call and the transaction.

The caller's iterable is read to its end first, so that no lock is held while it runs, nothing is written if it
raises, and the transaction can start again. Beyond a few megabytes the branches wait in an unnamed file.
"""

import pickle
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

from vega_celery.lifecycle.drafts import Entry

_IN_MEMORY = 4 << 20


class Spool:
    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._count = 0

    def fill(self, entries: Iterable[Entry]) -> "Spool":
        for entry in entries:
            pickle.dump(entry, self._file, pickle.HIGHEST_PROTOCOL)
            self._count += 1
        return self

    def __iter__(self) -> Iterator[Entry]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
