"""Seeded random workflows, as JSON. Each call has a `path`, and one that `fails` does so that many times."""

SHORT = (0.02, 0.6)
"""Seconds of a timeout or a sleep: about as long as the caller takes to answer, so that either may come first."""


def root(random, path, number):
    """Neighbours by `number` share a key."""
    spec = workflow(random, path, depth=0)
    key = f"order-{number // 24}" if random.random() < 0.3 else None
    cancel_at = random.randint(1, 2 * len(spec["calls"])) if random.random() < 0.3 else None
    return spec | {"key": key, "cancel_at": cancel_at}


def workflow(random, path, depth):
    kinds = ["step"] * 6 + ["task"] * 3 + ["promise"] * 2 + ["sleep", "join", "scope"] + ["workflow"] * 2 * (depth < 2)
    count = random.randint(2, 4 if depth else 7)
    calls = [call(random, f"{path}.{index}", random.choice(kinds), depth) for index in range(count)]
    return {"kind": "workflow", "path": path, "calls": calls, "retries": random.choice([0, 0, 1])}


def call(random, path, kind, depth):
    if kind == "step":
        return effect(random, path, kind) | {"is_caught": random.random() < 0.3}
    if kind == "task":
        return effect(random, path, kind) | waiting(random)
    if kind == "workflow":
        return workflow(random, path, depth + 1) | undo(random, 0.3) | waiting(random)
    if kind == "promise":
        return promise(random, path)
    if kind == "sleep":
        return {"kind": kind, "path": path, "seconds": random.uniform(*SHORT)}
    return join(random, path, depth) if kind == "join" else scope(random, path)


def undo(random, share):
    own = {"seconds": random.choice([0, 0.02, 0.1]), "fails": int(random.random() < 0.05)}
    return {"undo": own | {"takes_key": random.random() < 0.3} if random.random() < share else None}


def effect(random, path, kind, undos=0.6):
    """Some are slow, so that faults and cancels meet them."""
    spec = {"kind": kind, "path": path, "seconds": random.choices([0, 0.01, 0.05, 0.3, 2], [20, 10, 10, 8, 2])[0]}
    return spec | {"heeds": random.random() < 0.3, "fails": random.choice([0] * 12 + [1, 2])} | undo(random, undos)


def waiting(random):
    """After a timeout the body waits again if it `insists`. Otherwise it leaves the task to itself."""
    timeout = random.uniform(*SHORT) * random.choice([1, 5]) if random.random() < 0.5 else None
    return {"timeout": timeout, "insists": random.random() < 0.6, "is_caught": random.random() < 0.3}


def promise(random, path):
    spec = {"kind": "promise", "path": path, "rejects": random.random() < 0.15, "is_early": random.random() < 0.3}
    return spec | {"in_transaction": random.random() < 0.4} | waiting(random)


def join(random, path, depth):
    """Its own effect, which its undo undoes, is that of its `then`."""

    def branch(below):
        if depth < 1 and random.random() < 0.2:
            return workflow(random, below, depth + 2)
        return effect(random, below, "task", undos=0)

    branches = [branch(f"{path}.{index}") for index in range(random.randint(2, 4))]
    spec = effect(random, path, "join", undos=0.4)
    return spec | {"calls": branches, "is_open": random.random() < 0.3}


def scope(random, path):
    """Its tasks are waited for together, after the block. A step that fails in the block cancels them."""
    kinds = [random.choice(["task", "task", "step"]) for _ in range(random.randint(1, 3))]
    calls = [effect(random, f"{path}.{index}", kind) for index, kind in enumerate(kinds)]
    calls = [it | {"fails": 0} if it["kind"] == "task" else it for it in calls]
    return {"kind": "scope", "path": path, "calls": calls}


def walk(spec):
    """In the order in which the calls are made."""
    yield spec
    for below in spec.get("calls", ()):
        yield from walk(below)


def needed(spec):
    """The calls whose effects must stand once the workflow has succeeded."""
    may_be_left = spec.get("is_caught") or (spec.get("timeout") and not spec["insists"])
    if spec["kind"] in ("step", "task", "join") and not (may_be_left and spec["fails"]):
        yield spec
    for below in () if may_be_left else spec.get("calls", ()):
        yield from needed(below)
