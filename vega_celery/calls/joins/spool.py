"""Holds a join's branches between the call and the transaction.

The caller's iterable is read to its end first, so that no lock is held while the iterable runs, nothing is written
if it raises, and the transaction can start again. Beyond a few megabytes the branches wait in an unnamed file.
"""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

_IN_MEMORY = 4 << 20


class Spool:
    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._sizes: list[int] = []

    def append(self, batch: bytes) -> None:
        self._sizes.append(self._file.write(batch))

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return map(self._file.read, self._sizes)

    def close(self) -> None:
        self._file.close()
