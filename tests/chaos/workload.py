"""Seeded random work, as JSON that the bodies act out. A node's `path` is its name and its value."""

POLICIES = ["queue", "queue", "drop", "replace", "latest"]
WIDE, KEYED, HUGE = (64, 400), (200, 700), (2000, 4000)
NEVER = 3600


def root(random, number, lease):
    """The rare kinds come by number, so that a short run has them too."""
    path = f"r{number}"
    if number % 500 == 25:
        return large_map(random, path, lease, HUGE)
    if number % 150 == 5:
        return large_map(random, path, lease, KEYED)
    if number % 40 == 2:
        return nested_compensations(random, path, lease)
    if number % 20 == 3:
        return late_join(random, path, lease, ["all", 0, "all", 1][number // 20 % 4])
    if number % 10 == 4:
        return canvas(random, path, lease, ["chain", "chord", "chain into a chord"][number // 10 % 3])
    if random.random() < 0.15:
        return leaf(random, path, lease, keyed=True)
    return parent(random, path, lease, depth=0)


def time_limits(random, lease):
    """Shorter than most stalls, and far longer than a body takes."""
    return {"time_limit": lease * 0.75} | random.choice([{}, {"soft_time_limit": lease / 2}])


def instant(path):
    return {"path": path, "seconds": 0, "heeds": True, "fails": False, "retries": 0}


def bare_leaf(random, path, lease, may_fail=True, may_be_slow=True):
    spec = {"path": path, "seconds": random.choice([0, 0, 0, 0.005, 0.03]), "heeds": random.random() < 0.7}
    if random.random() < 0.004 and may_be_slow:
        # Long enough for a frozen worker to thaw while the next attempt still runs.
        spec |= {"seconds": lease, "heeds": False}
    return spec | {"fails": may_fail and random.random() < 0.03, "retries": int(random.random() < 0.05)}


def leaf(random, path, lease, keyed=False, may_fail=True):
    spec, options = bare_leaf(random, path, lease, may_fail, may_be_slow=not keyed), {}
    if keyed:
        limit = random.choice([1, 1, 2])
        policy = random.choice(POLICIES) if limit == 1 and "." not in path else "queue"
        options = {"key": f"limit{limit}-{policy}-{random.randrange(8)}", "key_limit": limit, "on_conflict": policy}
    elif random.random() < 0.03:
        options = {"countdown": random.random()}
    if random.random() < 0.5 and spec["seconds"] < lease:
        options |= time_limits(random, lease)
    return spec | {"options": options}


def join(path, kind, rule, branches, compensates, aside=(), **more):
    need = {"one": 1, "n": 2}.get(kind)
    spec = {"path": path, "kind": kind, "rule": rule, "need": need, "compensates": compensates}
    return spec | {"branches": branches, "aside": list(aside), **more}


def parent(random, path, lease, depth):
    kind = random.choice(["all"] * 5 + ["one", "n", "open", "map"])
    is_wide = kind == "map" and random.random() < 0.35
    width = random.randint(*WIDE) if is_wide else random.randint(2, 6)
    rule = {"cancel_rest": random.random() < 0.25}
    if kind in ("all", "open", "map"):
        rule["tolerate"] = random.choice([0, 1, "all"])
        if kind == "map" and not is_wide:
            rule["max_parallel"] = 2
        if random.random() < 0.1:
            rule["backup_after"] = lease / 4
    if random.random() < 0.1:
        rule["deadline"] = random.uniform(0.2, 2 * lease)
    limits = time_limits(random, lease) if kind == "map" and random.random() < 0.5 else {}

    def branch(index):
        below, roll = f"{path}.{index}", random.random()
        if kind == "map":
            return bare_leaf(random, below, lease, not is_wide or rule["tolerate"] == "all", may_be_slow=not limits)
        if roll < 0.15 and depth < 2:
            return parent(random, below, lease, depth + 1)
        if roll < 0.25:
            return {**leaf(random, below, lease), "first": leaf(random, f"{below}.first", lease)}
        return leaf(random, below, lease, keyed=roll > 0.95 and "backup_after" not in rule)

    aside = [leaf(random, f"{path}.aside{n}", lease, may_fail=False) for n in range(random.choice([0, 0, 2]))]
    branches = [branch(index) for index in range(width)]
    return join(path, kind, rule, branches, random.random() < 0.2, aside, limits=limits)


def large_map(random, path, lease, widths):
    """Too large for one transaction. The items of keyed ones share their keys with each other and with other maps."""
    rule = {"tolerate": random.choice([0, "all", "all"]), "cancel_rest": random.random() < 0.5}
    ending = random.choice(["whole", "whole", "deadline", "cancel", "failure"])
    if ending == "deadline":
        rule["deadline"] = random.choice([0.2, lease, 4 * lease]) * random.uniform(0.5, 1.5)
    limits = time_limits(random, lease) if random.random() < 0.5 else {}

    def item(below):
        spec = instant(below)
        if random.random() < 0.1:
            spec = bare_leaf(random, below, lease, rule["tolerate"] == "all", may_be_slow=not limits)
        return spec | ({"domain": random.randrange(3000)} if widths == KEYED else {})

    items = [item(f"{path}.{index}") for index in range(random.randint(*widths))]
    if ending == "failure":
        random.choice(items)["fails"], rule["tolerate"] = True, 0
    more = {"limits": limits, "is_cancelled_midway": ending == "cancel"}
    return join(path, "map", rule, items, random.random() < 0.6, **more)


def late_join(random, path, lease, tolerate):
    """An open join whose block stops after `waits_after` branches until the deadline has decided it."""
    rule = {"tolerate": tolerate, "deadline": random.uniform(0.05, 0.4)}
    branches = [leaf(random, f"{path}.{index}", lease) for index in range(random.randint(3, 5))]
    return join(path, "open", rule, branches, random.random() < 0.3, waits_after=random.randint(0, 2))


def nested_compensations(random, path, lease):
    """A branch fails on its third trip through the queue, and so cancels joins that have begun beside it."""

    def inner(below, depth):
        last = inner(f"{below}.1", depth + 1) if depth < 2 and random.random() < 0.3 else None
        last = last or instant(f"{below}.1") | {"options": {"countdown": NEVER}}
        return join(below, "all", {"tolerate": 0}, [leaf(random, f"{below}.0", lease, may_fail=False), last], True)

    failing = instant(f"{path}.1") | {"fails": True, "retries": 1, "first": instant(f"{path}.1.first")}
    return join(path, "all", {"tolerate": 0, "cancel_rest": True}, [inner(f"{path}.0", 1), failing], True)


def canvas(random, path, lease, shape):
    """Celery's own. A stage of several steps is a chord's header. Each step's id is its path."""
    header = random.randint(2, 5)
    sizes = {"chain": [1] * random.randint(2, 4), "chord": [header, 1], "chain into a chord": [1, header, 1]}[shape]
    stages = [[leaf(random, f"{path}.{at}.{n}", lease) for n in range(size)] for at, size in enumerate(sizes)]
    return {"path": path, "shape": shape, "stages": stages}


def walk(spec):
    yield spec
    steps = [step for stage in spec.get("stages", ()) for step in stage]
    first = [spec["first"]] if "first" in spec else []
    for below in (*spec.get("branches", ()), *spec.get("aside", ()), *first, *steps):
        yield from walk(below)


def succeeds(spec):
    """Whether it succeeds if nobody cancels it. None if that depends on timing."""
    if "branches" not in spec:
        if spec.get("options", {}).get("on_conflict", "queue") != "queue":
            return None
        return not spec["fails"] and not spec.get("first", {}).get("fails")
    outcomes, tolerate = [succeeds(branch) for branch in spec["branches"]], spec["rule"].get("tolerate")
    if "waits_after" in spec:
        return tolerate == "all"
    need = spec["need"] or (0 if tolerate == "all" else len(outcomes) - tolerate)
    if len(outcomes) - outcomes.count(False) < need:
        return False
    return True if (0 if "deadline" in spec["rule"] else outcomes.count(True)) >= need else None
