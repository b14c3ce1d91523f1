"""The rules as a fixed point over a plain list of nodes: no counters, no waits table, no locks."""

from dataclasses import dataclass, field

FINAL = ("success", "error", "cancelled")
FAILED = "<failure>"
UNKEPT = "<a value that was thrown away>"
ALL = float("inf")


class Refused(Exception):
    """The call raises, and nothing is written."""


@dataclass(eq=False, repr=False)
class Node:
    id: str
    parent: "Node | None" = None
    after: list = field(default_factory=list)
    key: str | None = None
    policy: str = "queue"
    limit: int = 1
    is_branch: bool = False  # or an earlier step of a chain that is one
    fed_by: "Node | None" = None
    spared: bool = False
    keeps: bool = True  # its value
    is_wanted: bool = False  # what its body returns may become an input
    expires: bool = False
    links: bool = False
    own_fair_key: str | None = None
    # As a join.
    branches: list | None = None
    need: int | None = None
    tolerate: int = 0
    cancel_rest: bool = False
    has_then: bool = False
    compensates: bool = False
    max_parallel: int | None = None
    is_open: bool = False
    # What has happened.
    state: str = "idle"
    stage: str = "idle"  # then: deps, key, gathering, body, following
    reason: str | None = None
    doomed: bool = False
    holds_key: bool = False
    contends: bool = False
    follows: "Node | None" = None
    value: object = None
    input: object = None
    attempts: int = 0
    recoveries: int = 0
    ended_at: int = 0
    is_held_back: bool = False  # by flow control, while it is queued; the store's choice
    rides: bool | None = False  # in a parcel, while it is queued; None if that is the store's choice
    report: str | None = None  # then: taken, made

    def __repr__(self):
        def short(value):
            return [short(it) for it in value] if isinstance(value, list) else getattr(value, "id", value)

        blank = vars(Node(""))
        return " ".join(f"{name}={short(value)}" for name, value in vars(self).items() if value != blank[name])

    @property
    def verdict(self):
        return "cancelled" if self.reason else self.state if self.state in FINAL else None

    @property
    def fair_key(self):
        return self.own_fair_key or (self.parent and self.parent.fair_key)

    @property
    def has_message(self):
        return self.state == "queued" and not self.is_held_back

    @property
    def owes_undo(self):
        return self.compensates and self.state in ("error", "cancelled")

    @property
    def report_standing(self):
        """A report is due from the end of a task with links, until it is taken."""
        is_owed = self.links and self.state in FINAL and self.report != "made"
        return (self.report or "due") if is_owed else None

    def is_below(self, other):
        return self.parent is not None and (self.parent is other or self.parent.is_below(other))


class Model:
    def __init__(self):
        self.nodes, self.line, self.clock, self.calling = [], [], 0, []
        self.raises_cycles = True
        self.coming = []  # those that a cascade has yet to reach
        self.before_settling = lambda model: None
        self.cascades_at_once = False

    def __getitem__(self, task_id):
        return next(node for node in self.nodes if node.id == task_id)

    def add(self, node):
        self.nodes.append(node)
        self.calling.append(node)
        if node.parent is not None and node.parent.doomed and not node.spared:
            self.cancel(node, "parent")
        return node

    def end(self, node, state, value=None):
        node.state, node.value, node.ended_at = state, value if node.keeps else UNKEPT, self.clock
        if state == "error":
            self.doom(node)

    def cancel(self, node, reason):
        self.cancel_together([node], reason)

    def cancel_together(self, nodes, reason):
        for node in nodes:
            if node.verdict is None:
                node.reason, node.ended_at = reason, self.clock
                node.state = "cancelling" if node.state == "running" else "cancelled"
        for node in nodes:
            self.doom(node)

    def doom(self, node):
        if not node.doomed:
            node.doomed = True
            self.cascade([it for it in self.nodes if it.parent is node and not it.spared])

    def cascade(self, nodes):
        self.coming += nodes
        while self.cascades_at_once and self.coming:
            self.cancel(self.coming.pop(), "parent")

    def follow(self, node, target):
        node.state, node.stage, node.follows = "parked:deps", "following", target
        self.refuse_cycle(node)

    def reach_deadline(self, join):
        succeeded = [branch for branch in join.branches if branch.verdict == "success"]
        fires = join.need is None and len(join.branches) - len(succeeded) <= join.tolerate
        self.decide(join, fires and (join.tolerate == ALL or not join.is_open), cancel_rest=True)

    def settle(self):
        """Applies the first rule that fits the oldest node, until none does."""
        self.before_settling(self)
        self.cascades_at_once = True
        self.cascade([])
        rules = (self.free_key, self.hear, self.get_key, self.admit, self.compensate)
        while any(rule(node) for rule in rules for node in (self.line if rule == self.get_key else self.nodes)):
            pass
        self.clock, self.cascades_at_once = self.clock + 1, False

    def free_key(self, node):
        if node.state not in FINAL or not node.contends:
            return False
        has_cancelled = node.holds_key and (node.doomed or node.branches is not None)
        if has_cancelled and any(it.state == "cancelling" for it in self.below(node)):
            return False
        node.contends = node.holds_key = False
        self.line = [it for it in self.line if it is not node]
        return True

    def compensate(self, join):
        if not join.owes_undo:
            return False
        below = self.below(join)
        lent = join.branches if join.stage in ("gathering", "body", "following") else []
        inner_undos = [it for it in self.nodes if it.spared and it.parent in below]
        if any(it.state not in FINAL for it in below + lent + inner_undos) or any(it.owes_undo for it in below):
            return False
        join.compensates = False
        if any(it.attempts or it.state == "success" for it in below + lent):
            outcomes = [branch.value if branch.state == "success" else FAILED for branch in join.branches]
            self.nodes.append(Node(f"{join.id}/undo", join, spared=True, is_wanted=True, input=outcomes))
        return True

    def below(self, top):
        return [it for it in self.nodes if it.is_below(top) and not self.is_shielded(it, top)]

    def is_shielded(self, node, top):
        return node is not top and (node.spared or self.is_shielded(node.parent, top))

    def hear(self, node):
        if node.state != "parked:deps":
            return False
        if node.stage == "gathering":
            return self.gather(node)
        if node.stage == "deps" and node.fed_by is not None:
            return self.feed(node, node.fed_by)
        targets = [node.follows] if node.stage == "following" else node.after
        verdicts = [target.verdict for target in targets]
        if node.stage == "following" and verdicts[0] in ("success", "error"):
            self.end(node, verdicts[0], node.follows.value)
        elif any(verdict not in (None, "success") for verdict in verdicts):
            return self.lose_dependency(node)
        elif all(verdicts):
            self.contend(node)
        else:
            return False
        return True

    def lose_dependency(self, node):
        """`parent` outranks `dep-failure`."""
        if any(node is it or (node.is_below(it) and not self.is_shielded(node, it)) for it in self.coming):
            return False
        self.cancel(node, "dep-failure")
        return True

    def feed(self, node, step):
        if step.verdict == "cancelled":
            return self.lose_dependency(node)
        if step.verdict == "error" or step.value == UNKEPT:
            self.end(node, "error")
        elif step.verdict == "success":
            node.input = step.value
            self.contend(node)
        return step.verdict is not None

    def gather(self, join):
        verdicts = [branch.verdict for branch in join.branches]
        succeeded, pending = verdicts.count("success"), verdicts.count(None)
        is_complete = not pending and not join.is_open
        if join.need is None:
            hopeless = len(verdicts) - succeeded - pending > join.tolerate
            fires = is_complete and not hopeless
        else:
            hopeless, fires = succeeded + pending < join.need, succeeded >= join.need
        if fires or (hopeless and (is_complete or join.cancel_rest)):
            self.decide(join, fires, join.cancel_rest)
            return True
        return False

    def decide(self, join, fires, cancel_rest):
        join.stage = "body"
        if not fires:
            return self.end(join, "error")
        merged = [branch.value if branch.verdict == "success" else FAILED for branch in join.branches]
        if join.need is not None:
            winners = [it for it in enumerate(join.branches) if it[1].verdict == "success"]
            first = sorted(winners, key=lambda it: it[1].ended_at)[: join.need]
            merged = [branch.value for _, branch in sorted(first, key=lambda it: it[0])]
        if UNKEPT in merged:
            return self.end(join, "error")
        if cancel_rest:
            self.cascade([it for it in self.nodes if it.parent is join and it.is_branch and it.state not in FINAL])
        join.input = merged
        if join.has_then:
            join.state = "queued"
            return None
        return self.end(join, "success", merged)

    def admit(self, node):
        join = node.parent if node.is_branch else None
        if node.state != "idle" or (join is not None and join.stage not in ("gathering", "body")):
            return False
        if join is not None and join.max_parallel is not None:
            going = [it for it in join.branches if it.state not in (*FINAL, "idle")]
            if len(going) >= join.max_parallel:
                return False
        if node.after or node.fed_by:
            node.state, node.stage = "parked:deps", "deps"
            self.refuse_cycle(node)
        else:
            self.contend(node)
        return True

    def rivals(self, key, parent, but=None):
        """Holders that will do the work, then waiters."""
        others = [it for it in self.nodes if it.key == key and it.contends and it is not but and it.verdict is None]
        own = [it for it in others if it.holds_key and parent is not None and (parent is it or parent.is_below(it))]
        return sorted((it for it in others if it not in own), key=lambda it: not it.holds_key)

    def contend(self, node):
        if node.key is None:
            return self.launch(node)
        rivals = self.rivals(node.key, node.parent, node)
        if node.policy == "drop" and rivals:
            return self.cancel(node, "dedupe")
        if node.policy == "replace":
            self.cancel_together(rivals, "dedupe")
        elif node.policy == "latest":
            self.cancel_together([rival for rival in rivals if not rival.holds_key], "orphaned-intent")
        if node.verdict is None:
            node.contends, node.stage, node.state = True, "key", "parked:coordinator"
            self.line.append(node)
            if not self.get_key(node):
                self.refuse_cycle(node)
        return None

    def get_key(self, node):
        is_first = next(it for it in self.line if it.key == node.key) is node
        if not is_first or node.verdict or len(self.holders(node.key)) >= node.limit:
            return False
        self.line.remove(node)
        node.holds_key = True
        self.launch(node)
        return True

    def holders(self, key):
        return [node for node in self.nodes if node.key == key and node.holds_key]

    def launch(self, node):
        if node.branches is None:
            node.state, node.stage = "queued", "body"
        else:
            node.state, node.stage = "parked:deps", "gathering"
            self.refuse_cycle(node)

    def refuse_cycle(self, node):
        can_end = set()
        while more := {it for it in self.nodes if it not in can_end and self.can_end(it, can_end)}:
            can_end |= more
        if node not in can_end:
            if node in self.calling and self.raises_cycles:
                raise Refused
            self.end(node, "error")

    def can_end(self, node, can_end):
        if node.verdict is not None:
            return True
        if node.stage == "key":
            holders = self.holders(node.key)
            return not holders or any(holder in can_end for holder in holders)
        if node.stage == "idle" and node.is_branch and node.parent.stage == "gathering":
            blocked = [it for it in node.parent.branches if it.state.startswith("parked") and it not in can_end]
            return node.parent.max_parallel is None or len(blocked) < node.parent.max_parallel
        if node.stage == "idle":
            return not node.is_branch or node.parent in can_end
        steps = [it for it in self.nodes if it.parent is node and it.is_branch]
        needs = {
            "deps": [node.fed_by] if node.fed_by else node.after,
            "gathering": (node.branches or []) + steps,
            "following": [node.follows],
        }.get(node.stage, [])
        return all(other in can_end for other in needs)
