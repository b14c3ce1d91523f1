"""The tasks of a workflow's earlier attempts, on offer to like tasks that its record cannot pair with them.

A *part* is any task that the body starts: by itself, or at any depth in a join.
"""

import hashlib
from typing import NamedTuple

from vega_celery.lifecycle import values
from vega_celery.lifecycle.states import Word

THEN = -1
"""Stands for `then` among the numbers of a join's branches."""

LENT = "lent"
"""The `likeness` of a part whose outcome has passed to a later one."""

SEPARATOR = ","
"""A renamed task's `call` and `form` list each spelling. It is offered under the first, and takes under any."""


class Form(Word):
    """How the body starts a part. The record pairs parts of one form itself, unless they are `INNER`."""

    START = "s"
    BRANCH = "b"
    ADDED = "a"  # a branch of an open join. The record knows it by its name too, so its call's digest follows.
    INNER = "i"  # a `then`, a step of a chain, or a task of a nested join


class Catch(Word):
    """Why a part may not be taken without a decision."""

    OWES_UNDO = "owes undo"  # its join has an undo, which would get its work too
    CLEANED_UP = "cleaned up"  # its join's value went to clean-up
    FED_UNDONE = "fed undone"  # it was fed the value of a borrowed task that has been undone
    GIVEN_UNDONE = "given undone"  # its join was given such a value, which matters only if the part was


class Likeness(NamedTuple):
    """What a part is known by. The column `likeness` has them joined by colons."""

    call: str  # of its name and its own arguments
    context: str = ""  # of its custom headers, which may name a customer
    form: str = ""  # a `Form`
    fed: str | None = None  # of the value that it was fed, or "" if it takes none. None until it is admitted.

    @classmethod
    def load(cls, stored: str | None) -> "Likeness":
        return cls(*(stored or "").split(":"))

    def dump(self) -> str:
        return ":".join(digest for digest in self if digest is not None)

    @property
    def calls(self) -> list[str]:
        return self.call.split(SEPARATOR)

    @property
    def forms(self) -> list[str]:
        return self.form.split(SEPARATOR)

    def may_take(self, form: str) -> bool:
        return self.form == Form.INNER or form not in self.forms


class Offer(NamedTuple):
    """A row of `vega_offers`, without its workflow's id."""

    part_id: str
    number: int  # of the carried call that has the part
    branch: int
    call: str  # this and the next three are its `Likeness`
    context: str
    form: str
    fed: str | None = None  # None until the part is known to have succeeded, stopped or been admitted
    catch: str | None = None  # a `Catch`


def digest_of(value: bytes) -> str:
    """The order of named branches does not count, nor does the task that a tolerated failure names."""
    shape = values.shape(value)
    if shape in values.MERGED:
        parts = [name + digest_of(part).encode() for name, part in values.unpack(value)]
        value = shape + b" ".join(sorted(parts) if shape == values.DICT else parts)
    return hashlib.blake2b(shape if shape == values.FAILURE else value, digest_size=12).hexdigest()
