"""Seeded random trees, as JSON that the bodies act out. A node's `path` is its name and its value."""

POLICIES = ["queue", "queue", "drop", "replace", "latest"]


def root(random, number, lease):
    path = f"r{number}"
    if random.random() < 0.15:
        return leaf(random, path, lease, keyed=True)
    return parent(random, path, lease, depth=0)


def leaf(random, path, lease, keyed=False, may_fail=True):
    spec = {"path": path, "seconds": random.choice([0, 0, 0, 0.005, 0.03]), "heeds": random.random() < 0.7}
    if random.random() < 0.004 and not keyed:
        # Long enough for a frozen worker to thaw while the next attempt still runs.
        spec |= {"seconds": lease, "heeds": False}
    spec |= {"fails": may_fail and random.random() < 0.03, "retries": int(random.random() < 0.05)}
    if keyed:
        limit = random.choice([1, 1, 2])
        policy = random.choice(POLICIES) if limit == 1 and "." not in path else "queue"
        spec["options"] = {
            "key": f"limit{limit}-{policy}-{random.randrange(8)}",
            "key_limit": limit,
            "on_conflict": policy,
        }
    elif random.random() < 0.03:
        spec["options"] = {"countdown": random.random()}
    return spec


def parent(random, path, lease, depth):
    kind = random.choice(["all"] * 5 + ["one", "n", "open", "map"])
    is_wide = kind == "map" and random.random() < 0.35
    width = random.randint(64, 400) if is_wide else random.randint(2, 6)
    rule = {"cancel_rest": random.random() < 0.25}
    if kind in ("all", "open", "map"):
        rule["tolerate"] = random.choice([0, 1, "all"])
        if kind == "map" and not is_wide:
            rule["max_parallel"] = 2
        if random.random() < 0.1:
            rule["backup_after"] = lease / 4
    if random.random() < 0.1:
        rule["deadline"] = random.uniform(0.2, 2 * lease)

    def branch(index):
        below, roll = f"{path}.{index}", random.random()
        if kind == "map":
            spec = leaf(random, below, lease, may_fail=not is_wide or rule["tolerate"] == "all")
            return {name: value for name, value in spec.items() if name != "options"}
        if roll < 0.15 and depth < 2:
            return parent(random, below, lease, depth + 1)
        if roll < 0.25:
            return {**leaf(random, below, lease), "first": leaf(random, f"{below}.first", lease)}
        return leaf(random, below, lease, keyed=roll > 0.95 and "backup_after" not in rule)

    return {
        "path": path,
        "kind": kind,
        "rule": rule,
        "need": {"one": 1, "n": 2}.get(kind),
        "compensates": random.random() < 0.2,
        "branches": [branch(index) for index in range(width)],
        "aside": [leaf(random, f"{path}.aside{n}", lease, may_fail=False) for n in range(random.choice([0, 0, 2]))],
    }


def walk(spec):
    yield spec
    for below in (*spec.get("branches", ()), *spec.get("aside", ()), *([spec["first"]] if "first" in spec else ())):
        yield from walk(below)


def succeeds(spec):
    """Whether it succeeds if nobody cancels it. None if that depends on timing."""
    if "branches" not in spec:
        if spec.get("options", {}).get("on_conflict", "queue") != "queue":
            return None
        return not spec["fails"] and not spec.get("first", {}).get("fails")
    outcomes, tolerate = [succeeds(branch) for branch in spec["branches"]], spec["rule"].get("tolerate")
    need = spec["need"] or (0 if tolerate == "all" else len(outcomes) - tolerate)
    if len(outcomes) - outcomes.count(False) < need:
        return False
    return True if (0 if "deadline" in spec["rule"] else outcomes.count(True)) >= need else None
