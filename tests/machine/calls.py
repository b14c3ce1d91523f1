"""What callers do: start tasks and joins with every option, add branches, and cancel."""

from hypothesis import strategies as st

from tests.machine.base import HOUR, Base, choose, picks, sometimes, work
from tests.machine.model import ALL, FINAL, Node, Refused
from tests.machine.moves import move
from tests.support import vega
from vega_celery import KeyHeld
from vega_celery.settle import timers

NOWHERE = {"parent": None, "after": []}
SHORTEST_PARCEL = 3

queueing = st.sampled_from([{}, {}, {}, {"key": "a"}, {"key": "a"}, {"key": "b", "key_limit": 2}])
keys = queueing | st.fixed_dictionaries(
    {"key": st.just("a"), "on_conflict": st.sampled_from(["queue", "drop", "replace", "latest"])}
)
places = st.just(NOWHERE) | st.fixed_dictionaries({"parent": st.none() | picks, "after": st.lists(picks, max_size=2)})
extras = st.fixed_dictionaries({"ignore_result": sometimes, "expires": sometimes, "link": sometimes})
flags = st.fixed_dictionaries({"cancel_rest": sometimes, "has_then": st.booleans(), "compensates": st.booleans()})
own_branches = st.fixed_dictionaries(
    {
        "shape": st.sampled_from(["task", "task", "task", "chain", "join"]),
        "key": queueing,
        "after": st.just([]) | st.just([]) | st.lists(picks, max_size=1),
        "extras": extras,
        "flags": flags,
    }
)
branches = picks | own_branches | own_branches


def as_options(extras):
    given = {"ignore_result": True, "expires": HOUR, "link": work.s()}
    return {name: value for name, value in given.items() if extras.get(name)}


def as_join_options(join):
    then, compensate = (work.s() if wanted else None for wanted in (join.has_then, join.compensates))
    return {"cancel_rest": join.cancel_rest, "deadline": HOUR, "then": then, "compensate": compensate}


class Calls(Base):
    def has_room(self):
        """With more under way, few tasks would come to their end."""
        return sum(node.state not in FINAL for node in self.model.nodes) < 12

    def draft(self, place, key, extras, flow=None, **more):
        """A new node, and the options that ask for it."""
        nodes = self.model.nodes
        parent = self.any_node(place["parent"]) if nodes and place["parent"] is not None else None
        after = [self.any_node(pick) for pick in place["after"]] if nodes else []
        policy, limit = key.get("on_conflict", "queue"), key.get("key_limit", 1)
        node = Node(f"n{next(self.numbers)}", parent, after, key.get("key"), policy, limit, **more)
        node.expires, node.links = extras.get("expires", False), extras.get("link", False)
        has_body = node.branches is None or node.has_then
        node.keeps = not (has_body and extras.get("ignore_result")) or node.links or node.is_branch
        flow = self.flow_options() if flow is None else flow
        node.own_fair_key = flow.get("fair_key")
        options = {"task_id": node.id, "after": [self.real(it) for it in after], **key, **as_options(extras), **flow}
        return node, options | ({"parent": self.real(parent)} if parent else {})

    @move(when=has_room, place=places, key=keys, extras=extras)
    def start(self, place, key, extras):
        node, options = self.draft(place, key, extras)
        self.call(lambda: self.model.add(node), lambda: work.apply_async(**options))

    @move(when=has_room, policy=st.sampled_from(["share", "raise"]))
    def start_unless_held(self, policy):
        node, options = self.draft(NOWHERE, {"key": "a"}, {})
        rivals = [
            self.real(it)
            for it in self.model.rivals("a", None)
            if policy == "raise" or it.branches is None or it.has_then
        ]
        try:
            task_id = work.apply_async(**options, on_conflict=policy).id
        except KeyHeld as held:
            task_id = held.holder.id
        assert task_id in (rivals or [node.id])
        if not rivals:
            self.model.add(node)
            self.model.settle()
            self.model.calling = []

    def draft_join(self, place, key, extras, flags, tolerate=None):
        join, options = self.draft(place, key, extras, branches=[], **flags)
        if tolerate is not None:
            join.tolerate = tolerate
            options |= {"tolerate": "all" if tolerate == ALL else tolerate, "backup_after": HOUR}
        return join, options | as_join_options(join)

    @move(
        4,
        when=has_room,
        place=places,
        key=keys,
        extras=extras,
        flags=flags,
        given=st.lists(branches, max_size=3),
        need=st.sampled_from([0, 0, 0, 1, 2, 3]),
        tolerate=st.sampled_from([0, 0, 1, ALL]),
    )
    def join(self, place, key, extras, flags, given, need, tolerate):
        given = [it for it in given if isinstance(it, dict) or self.model.nodes]
        join, options = self.draft_join(place, key, extras, flags, None if need and given else tolerate)
        join.need = min(need, len(given)) or None
        if any(isinstance(it, int) for it in given):
            # Borrowed branches may decide the join at once, and then it is moot whether its own would deadlock.
            given = [{**it, "key": {}, "after": []} if isinstance(it, dict) else it for it in given]
        made = [self.branch(join, it) for it in given]

        def predict():
            self.model.add(join)
            for branch, nodes, _ in made:
                self.add_branch(join, branch, nodes)

        start = (lambda *it, **more: vega.wait_n(join.need, *it, **more)) if join.need else vega.wait_all
        self.call(predict, lambda: start([it[2] for it in made], **options))

    @move(
        3,
        when=has_room,
        place=places,
        key=keys,
        extras=extras,
        flags=flags,
        size=st.sampled_from([4, 6, 3, 5, 0, 1, 2]),
        max_parallel=st.sampled_from([None, None, 1, 2]),
        own_key=st.just({}) | queueing,
        tolerate=st.sampled_from([0, 1, ALL]),
    )
    def map(self, place, key, extras, flags, size, max_parallel, own_key, tolerate):
        join, options = self.draft_join(place, key, extras, flags, tolerate)
        join.max_parallel = max_parallel
        flow = self.flow_options()
        needs_pass = join.fair_key or "fair_key" in flow or "throttle" in flow | options
        rides = size >= SHORTEST_PARCEL and not (max_parallel or own_key or needs_pass)
        items = [self.part(join, own_key, flow=flow, rides=rides)[0] for _ in range(size)]

        def predict():
            self.model.add(join)
            for item in items:
                self.add_branch(join, item, [item])
            self.model.settle()
            for item in items if rides and (join.expires or join.stage != "gathering") else ():
                item.rides = None

        def make():
            vega.map(work.s().set(**own_key, **flow), range(size), max_parallel=max_parallel, **options)
            for row in self.site.sql("SELECT id, branch FROM vega_tasks WHERE parent_id = :id", id=join.id):
                items[row.branch].id = row.id

        self.call(predict, make)

    def part(self, join, key, extras=(), after=(), **more):
        """A task or a join that the join is written with."""
        node, options = self.draft({"parent": None, "after": after}, key, dict(extras), is_branch=True, **more)
        node.parent, node.is_wanted, node.expires = join, True, node.expires or join.expires
        return node, options

    def branch(self, join, given):
        """The node that counts, the nodes that are new, and what the call is given."""
        if not isinstance(given, dict):
            borrowed = self.any_node(given)
            return borrowed, [], vega.handle(self.real(borrowed))
        as_join = {"branches": [], **given["flags"]} if given["shape"] == "join" else {}
        node, options = self.part(join, given["key"], given["extras"], given["after"], **as_join)
        if as_join:
            inner = [self.part(node, {}) for _ in range(2)]
            node.branches = [it for it, _ in inner]
            signatures = [work.s().set(**it) for _, it in inner]
            return node, [node, *node.branches], vega.wait_all.s(signatures, **options, **as_join_options(node))
        if given["shape"] == "task":
            return node, [node], work.s().set(**options)
        last, its_options = self.part(join, {}, fed_by=node)
        return last, [node, last], work.s().set(**options) | work.s().set(**its_options)

    def add_branch(self, join, branch, nodes):
        if not branch.keeps:
            raise Refused
        join.branches.append(branch)
        for node in nodes:
            self.model.add(node)

    @move(2, when=has_room, place=places, key=keys, extras=extras, flags=flags, tolerate=st.sampled_from([0, 1, ALL]))
    def open_join(self, place, key, extras, flags, tolerate):
        join, options = self.draft_join(place, key, extras, flags, tolerate)
        join.is_open = True

        def make():
            opened = vega.open_join(**options)
            self.blocks[join.id] = (opened, opened.__enter__())

        self.call(lambda: self.model.add(join), make)

    def open_joins(self):
        return [node for node in self.model.nodes if node.is_open]

    @move(4, when=open_joins, pick=picks, given=branches)
    def add_to_open_join(self, pick, given):
        join = choose(self.open_joins(), pick)
        branch, nodes, signature = self.branch(join, given)

        def predict():
            self.add_branch(join, branch, nodes)
            if not nodes and join in self.gathering() and branch.verdict is None:
                self.model.calling.append(join)
                self.model.refuse_cycle(join)
            for node in nodes if join.stage in ("body", "following") else ():
                self.model.cancel(node, "parent")

        self.call(predict, lambda: self.blocks[join.id][1].add(signature))

    @move(when=open_joins, pick=picks, raises=sometimes)
    def close(self, pick, raises):
        join = choose(self.open_joins(), pick)
        self.blocks.pop(join.id)[0].__exit__(*((KeyError, KeyError(), None) if raises else (None, None, None)))
        join.is_open = False
        if raises:
            self.model.cancel(join, "orphaned-intent")
        self.model.settle()

    @move(when=lambda self: self.model.nodes, pick=picks)
    def cancel(self, pick):
        node = self.any_node(pick)
        is_active = node.state in ("running", "cancelling")
        expected = "too-late" if node.state in FINAL else "requested" if is_active else "cancelled"
        assert vega.handle(self.real(node)).cancel() == expected
        self.model.cancel(node, "abort")
        self.model.settle()

    def gathering(self):
        return [node for node in self.model.nodes if node.stage == "gathering" and node.verdict is None]

    @move(when=gathering, pick=picks)
    def reach_deadline(self, pick):
        join = choose(self.gathering(), pick)
        self.runtime.apply(lambda step: timers.wake(step, [join.id], early=True))
        self.model.reach_deadline(join)
        self.model.settle()
