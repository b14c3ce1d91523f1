"""A task's row while a step works on it."""

from typing import Any

from vega_celery.lifecycle.drafts import Plan
from vega_celery.lifecycle.states import FINAL, State

Changes = dict[str, dict[str, Any]]

UNNUMBERED = 1 << 62  # rows not yet stored sort after all others
_UNREAD = object()


class Row:
    """Remembers what is assigned to it, for the step to write. The defaults are the table's."""

    seq: int
    id: str
    name: str
    state: State
    root_id: str
    stripe: int
    created_at: float
    kind: str = "task"
    reason: str | None = None
    cause_id: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    parent_id: str | None = None
    role: str = "child"
    doom_id: str | None = None
    has_children: bool = False
    spared: bool = False
    cascades: bool = True
    watched: bool = False
    has_gates: bool = False
    blockers: int = 0
    queue: str | None = None
    priority: int | None = None
    delay: float | None = None
    due_at: float | None = None
    wake_at: float | None = None
    sent_at: float | None = None
    rides: bool = False
    epoch: int = 0
    live_epoch: int | None = None
    settled_epoch: int | None = None
    claim: str | None = None
    worker_id: str | None = None
    worker: str | None = None
    twin_epoch: int | None = None
    twin_claim: str | None = None
    twin_worker_id: str | None = None
    backup_after: float | None = None
    attempt: int = 0
    retries: int = 0
    recoveries: int = 0
    max_recoveries: int = 0
    key: str | None = None
    key_policy: str | None = None
    key_limit: int | None = None
    key_turn: int | None = None
    key_slot: int | None = None
    branch: int | None = None
    branch_name: str | None = None
    plan: str | None = None
    phase: str | None = None
    is_open: bool = False
    named: bool = False
    borrows: bool = False
    compensates: bool = False
    total: int = 0
    succeeded: int = 0
    failed: int = 0
    slack: int = 0
    next_branch: int = 0
    windowed: bool = False
    origin_id: str | None = None
    resumed_id: str | None = None
    spent: bool = False
    is_pruned: bool = False
    reports: bool = False
    report_at: float | None = None
    takes_input: bool = False
    keeps_payload: bool = False
    keeps_result: bool = True
    call: str | None = None
    run: str | None = None
    known_as: str | None = None
    backoff: float | None = None
    redelivered: bool | None = None
    is_wanted: bool | None = None
    hides_result: bool | None = None
    app: str | None = None
    shared_losses: int | None = None
    was_likeliest: bool | None = None

    # Large columns are assigned like the others, and read through `Step.blob`.
    payload: bytes | None
    options: bytes | None
    canvas: bytes | None
    shown: bytes | None
    input: bytes | None
    undo: bytes | None
    result: bytes | None
    error: bytes | None
    progress: bytes | None
    states: bytes | None

    _changes: Changes

    def __init__(self, changes: Changes, values: dict[str, Any]) -> None:
        vars(self).update(values, _changes=changes, state=State(values["state"]))

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name, _UNREAD) != value:
            vars(self)[name] = value
            self._changes.setdefault(self.id, {})[name] = value.value if isinstance(value, State) else value

    def __repr__(self) -> str:
        return f"{self.name}[{self.id}]"

    @property
    def is_final(self) -> bool:
        return self.state in FINAL

    @property
    def is_new(self) -> bool:
        return self.seq >= UNNUMBERED

    @property
    def verdict(self) -> State | None:
        """How others count it. An accepted cancel counts at once, whatever the body goes on to do."""
        if self.reason is not None:
            return State.CANCELLED
        return self.state if self.state in FINAL else None

    @property
    def rule(self) -> Plan:
        return Plan.load(self.plan or "{}")

    def is_live(self, epoch: int) -> bool:
        """The fence: whether the attempt with this epoch may write."""
        return epoch in (self.live_epoch, self.twin_epoch)
