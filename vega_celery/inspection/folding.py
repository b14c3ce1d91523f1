"""A tree cut down to what a person can read: a wide node keeps its notable children, and counts the rest."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vega_celery.inspection import lookup, records
from vega_celery.inspection.records import CallName, Entry
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.lifecycle.snapshots import Snapshot
from vega_celery.lifecycle.states import State
from vega_celery.runtime.core import Runtime
from vega_celery.store.database import Database
from vega_celery.store.reads import overview, step_reads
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
    steps: list[Entry] = field(default_factory=list, repr=False)
    folded_steps: dict[State, int] = field(default_factory=dict)
    call_number: int | None = None
    """The number of the call with which its parent, a workflow, started it."""
    undoes: CallName | None = None

    def below(self) -> list["FoldedNode | Entry"]:
        """The children and the steps. A workflow's come in the order of its calls, and its undos last."""
        if not self.snapshot.is_workflow:
            return [*self.children]
        places: list[tuple[float, FoldedNode | Entry]] = [(step.number, step) for step in self.steps]
        places += [(child.call_number, child) for child in self.children if child.call_number is not None]
        places.sort(key=lambda place: place[0])
        numbers = [0, *(number for number, _ in places)]
        times = [line.started_at if isinstance(line, Entry) else line.snapshot.created_at for _, line in places]
        # A task that a step started has no call of its own. It goes after that step, or else by its time.
        starters = {task_id: step.number for step in self.steps for task_id in step.started_ids}
        for child in sorted(self.children, key=lambda child: child.snapshot.created_at):
            if child.call_number is None:
                by_time = numbers[bisect_right(times, child.snapshot.created_at)]
                after = _UNLIMITED if child.undoes else starters.get(child.snapshot.id, by_time)
                places.append((after + 0.5, child))
        return [line for _, line in sorted(places, key=lambda place: place[0])]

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
    top = nodes[task_id]
    levels = {node.snapshot.id: level for level, node in top.walk() if node.snapshot.is_workflow}
    found = records.load(
        runtime,
        list(levels),
        opened=sorted((key for key, level in levels.items() if level != depth), key=levels.__getitem__),
        brief=brief,
        widest=WIDEST if fold else _UNLIMITED,
        most=max(most - len(nodes), WIDEST) if fold else _UNLIMITED,
    )
    for workflow_id, record in found.items():
        nodes[workflow_id].steps = record.entries
        nodes[workflow_id].folded_steps = _most_notable_first(record.folded)
    _note_calls(runtime.database, nodes, top, set(levels))
    return top


def has_stopped(runtime: Runtime, top: FoldedNode) -> bool:
    """Whether every task in `top` is final, and the store has no unfinished descendant, in a fold or added since.

    A workflow that has ended may still wait to start an undo.
    """
    for _, node in top.walk():
        if not all(state.is_final for state in (node.snapshot.state, *node.folded)):
            return False
    workflow_ids = [node.snapshot.id for _, node in top.walk() if node.snapshot.is_workflow]
    if workflow_ids and overview.has_undos_to_come(runtime.database, workflow_ids):
        return False
    return not overview.has_unfinished_below(runtime.database, top.snapshot.id)


def _note_calls(database: Database, nodes: dict[str, FoldedNode], top: FoldedNode, workflow_ids: set[str]) -> None:
    """Tells each child of a workflow which call started it, or which call it undoes."""
    parent_ids = workflow_ids | set(filter(None, [top.snapshot.parent_id]))
    child_ids = [task_id for task_id, node in nodes.items() if node.snapshot.parent_id in parent_ids]
    for call in step_reads.places(database, parent_ids, child_ids) if child_ids else ():
        name = CallName.of(call)
        if (child := nodes.get(call.target)) and child.snapshot.parent_id == call.task_id:
            child.call_number = child.call_number or name.number
        if undo := nodes.get(call.undo_id):
            undo.undoes = name


def _most_notable_first(counts: dict[State, int]) -> dict[State, int]:
    return {state: counts[state] for state in NOTABLE if state in counts}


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
                self.folded[parent_id] = _most_notable_first(tally)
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
