"""Which tasks to find, count or act on."""

from dataclasses import dataclass

from vega_celery.lifecycle.states import State


@dataclass(frozen=True)
class Filter:
    """A task must match every field that is set. Case and accents count only in `key`, `queue` and `parent`."""

    state: frozenset[State] | None = None
    name: str | None = None
    """`*` stands for any text. A name with no dot may leave out the module."""
    label: str | None = None
    """`*` stands for any text."""
    key: str | None = None
    queue: str | None = None
    error: str | None = None
    """Part of the error's type or message."""
    group: str | None = None
    """The id of a group of errors."""
    search: str | None = None
    """Part of the label, name, key or id."""
    since: float | None = None
    """Created, ended or held within these seconds."""
    older_than: float | None = None
    """Created more than these seconds ago."""
    roots: bool = False
    held: bool = False
    unresolved: bool = False
    """Held, or failed or cancelled and not resumed."""
    parent: str | None = None
    as_of: float | None = None
    """Ages count from this time, and a task that was created, ended or held after it is left out."""

    @property
    def needs_search_columns(self) -> bool:
        """Whether it misses a row that code for schema 0001 wrote, until that has been filled in."""
        return any(text is not None for text in (self.error, self.group, self.search)) or "*" in (self.label or "")
