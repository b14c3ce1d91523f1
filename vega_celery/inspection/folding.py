"""A tree cut down to what a person can read: a wide node keeps its notable children, and counts the rest."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vega_celery.inspection import lookup
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.runtime.core import Runtime
from vega_celery.store.database import Database
from vega_celery.store.reads import overview
from vega_celery.store.reads.task_reads import Found

WIDEST = 20
"""A node with more children than this is folded."""

NOTABLE = {
    State.ERROR: 5,
    State.CANCELLING: 3,
    State.RUNNING: 5,
    State.PARKED_COORDINATOR: 2,
    State.PARKED_DEPS: 3,
    State.QUEUED: 2,
    State.CANCELLED: 3,
    State.IDLE: 2,
    State.SUCCESS: 3,
}
"""The states from the most to the least worth a look, each with how many such children a folded node keeps."""

_MOST_KEPT_CHILDREN = 10
_MOST_IN_A_LEVEL = 200
_MOST_IN_A_TREE = 25_000
_READ_AHEAD = 1000
_UNLIMITED = 1 << 30
_RANK = {state: rank for rank, state in enumerate(NOTABLE)}


@dataclass(eq=False)
class FoldedNode:
    snapshot: Snapshot
    short_id: str
    children: list["FoldedNode"] = field(default_factory=list, repr=False)
    folded: dict[State, int] = field(default_factory=dict)
    """The children that are left out, by state."""

    def walk(self) -> Iterator[tuple[int, "FoldedNode"]]:
        """This node and all its descendants, each with its depth, parents first."""
        stack = [(0, self)]
        while stack:
            depth, node = stack.pop()
            yield depth, node
            stack.extend((depth + 1, child) for child in reversed(node.children))


def load(
    runtime: Runtime,
    task_id: str,
    *,
    brief: bool = True,
    fold: bool = True,
    depth: int | None = None,
    most: int = _MOST_IN_A_TREE,
) -> FoldedNode:
    """The tree below a task, to at most `depth` levels and, if it is folded, `most` rows.

    It takes several reads, so a running tree may show a parent and its child a moment apart.
    """
    chooser = _RowChooser(runtime.database, fold)
    rows = chooser.choose(task_id, _UNLIMITED if depth is None else depth, most)
    ids = [row.id for row in rows]
    short_ids = lookup.short_ids(runtime, ids)
    nodes = {task.id: FoldedNode(task, short_ids[task.id]) for task in lookup.snapshots(runtime, ids, brief=brief)}
    if task_id not in nodes:
        raise UnknownTask(task_id)
    for node in nodes.values():
        node.folded = chooser.folded.get(node.snapshot.id, {})
        if node.snapshot.id != task_id and (parent := nodes.get(node.snapshot.parent_id or "")):
            parent.children.append(node)
    return nodes[task_id]


def has_stopped(runtime: Runtime, top: FoldedNode) -> bool:
    """Whether every task in `top` is final, and the store has no unfinished descendant, in a fold or added since."""
    for _, node in top.walk():
        if not all(state.is_final for state in (node.snapshot.state, *node.folded)):
            return False
    return not overview.has_unfinished_below(runtime.database, top.snapshot.id)


class _RowChooser:
    """Chooses the rows to show, a level at a time. It reads ahead, so that a deep tree costs no query per level.

    A row's `width` is the number of its children, counted only far enough to tell that the row is wide.
    """

    def __init__(self, database: Database, fold: bool) -> None:
        self.folded: dict[str, dict[State, int]] = {}  # by parent: the children left out
        self._database = database
        self._fold = fold
        self._widest = WIDEST if fold else _UNLIMITED
        self._read_ahead: dict[str, list[Found]] = {}  # by parent: children that are read and not yet chosen

    def choose(self, task_id: str, depth: int, most: int) -> list[Found]:
        level = overview.outlines(self._database, [task_id], self._widest)
        chosen = list(level)
        while level:
            rows_left = min(_MOST_IN_A_LEVEL, most - len(chosen)) if self._fold else _UNLIMITED
            level = self._next_level([row for row in level if row.width], rows_left if depth else 0)
            chosen += level
            depth -= 1
        return chosen

    def _next_level(self, parents: list[Found], rows_left: int) -> list[Found]:
        """The children to show: all of a narrow parent's, a wide parent's notable ones, and none that do not fit."""
        narrow: list[Found] = []
        wide: list[Found] = []
        closed: list[Found] = []
        for parent in sorted(parents, key=lambda row: _RANK[row.state]):
            is_wide = parent.width > self._widest
            needed = _MOST_KEPT_CHILDREN if is_wide else parent.width
            if needed > rows_left:
                closed.append(parent)
                continue
            rows_left -= needed
            if is_wide:
                wide.append(parent)
            else:
                narrow.append(parent)
        level = self._all_children(narrow)
        if wide or closed:
            tallies = overview.children_by_state(self._database, [parent.id for parent in wide + closed])
            for parent_id, tally in tallies.items():
                self.folded[parent_id] = {state: tally[state] for state in NOTABLE if state in tally}
        for parent in wide:
            level += self._notable_children(parent.id)
        return level

    def _all_children(self, parents: list[Found]) -> list[Found]:
        # Reading ahead may have stopped part-way through a parent's children.
        if missing := [row.id for row in parents if len(self._read_ahead.get(row.id, ())) < row.width]:
            found = defaultdict(list)
            most = _READ_AHEAD if self._fold else _UNLIMITED
            for row in overview.outlines_below(self._database, missing, self._widest, most):
                found[row.parent_id].append(row)
            self._read_ahead.update(found)
        children: list[Found] = []
        for parent in parents:
            children += sorted(self._read_ahead.pop(parent.id, ()), key=lambda row: row.seq)
        return children

    def _notable_children(self, parent_id: str) -> list[Found]:
        """The children that a wide parent keeps. They are taken out of the parent's counts in `folded`."""
        left_out = Counter(self.folded[parent_id])
        kept: list[str] = []
        for state, count in list(left_out.items()):
            if most := min(count, NOTABLE[state], _MOST_KEPT_CHILDREN - len(kept)):
                found = overview.notable_children(self._database, parent_id, state, most)
                new = [task_id for task_id in found if task_id not in kept]
                left_out[state] -= len(new)
                kept += new
        self.folded[parent_id] = {state: count for state, count in left_out.items() if count > 0}
        return sorted(overview.outlines(self._database, kept, self._widest), key=lambda row: kept.index(row.id))
