"""Joins give the right values, and compensations run once and in order."""


def merged(record):
    for join, spec in record.joins():
        if not (runs := record.runs.get(join.id)):
            continue
        given = [runs[0]["merged"]] if spec["kind"] == "one" else runs[0]["merged"]
        branches = record.branches(join)
        if _may_fire_while_open(spec):
            branches = branches[: len(given)]
        elif len(branches) != len(spec["branches"]):
            yield f"{_named(join, spec)} fired with {len(branches)} of {len(spec['branches'])} branches"
            continue
        values = [_outcome(record, it, it.state == "success" and it.reason is None) for it in branches]
        if problem := _wrong_with(given, values, spec):
            yield f"{_named(join, spec)} {problem}{record.story(join.id)}"
        if any(run["merged"] != runs[0]["merged"] for run in runs):
            yield f"{_named(join, spec)} gave its attempts different values{record.story(join.id)}"


def _wrong_with(given, values, spec):
    for value, asked in zip(values, spec["branches"], strict=False):
        if "failure" not in value and value[0] != asked["path"]:
            return f"has {value} in the place of {asked['path']}"
    failures = sum("failure" in value for value in given)
    if spec["need"]:
        is_right = len(given) == spec["need"] and given == [it for it in values if it in given] and not failures
        return None if is_right else f"was given {given} of {values}"
    if spec["rule"]["tolerate"] != "all" and failures > spec["rule"]["tolerate"]:
        return f"fired with {failures} failures"
    return _difference(given, values)


def late_branches(record):
    """A join that fires while it is open has the branches added by its deadline. Later ones are cancelled, unrun."""
    for join, spec in record.joins():
        if join.id not in record.runs or not _may_fire_while_open(spec):
            continue
        count, due = len(record.runs[join.id][0]["merged"]), join.created_at + spec["rule"]["deadline"]
        if count > spec.get("waits_after", count):
            yield f"{_named(join, spec)} has {count} values, and was decided by branch {spec['waits_after']}"
        if any(add["index"] >= count and add["at"] < due for add in record.added[join.id]):
            yield f"{_named(join, spec)} has {count} values, and more were added before its deadline"
        for late in record.branches(join)[count:]:
            is_reused = late.state == "success" and late.origin_id is not None
            if late.attempt or late.id in record.runs or not (late.state == "cancelled" or is_reused):
                yield f"{late.id} was added late to {_named(join, spec)}, and is {late.state}{record.story(late.id)}"


def undone(record):
    for join, spec in record.joins():
        branches = record.branches(join)
        began = any(it.attempt or it.state == "success" for it in record.children[join.id] if it.role != "undo")
        is_owed = spec["compensates"] and began and join.state != "success"
        undos = [it for it in _undos(record, join) if it.state == "success"]
        if len(undos) != is_owed:
            yield f"{_named(join, spec)} is {join.state}, and was compensated {len(undos)} times{record.story(join.id)}"
        for run in (run for undo in undos for run in record.runs[undo.id]):
            real = [_outcome(record, it, it.state == "success") for it in branches]
            # An open join may have been given more branches since, but none that ran.
            count = len(run["merged"])
            is_short = spec["kind"] == "open" and not any(it.attempt for it in branches[count:])
            if problem := _difference(run["merged"], real[:count] if is_short else real):
                yield f"the compensation of {_named(join, spec)} {problem}{record.story(run['id'])}"


def undo_order(record):
    for outer, inner in nested_compensations(record):
        if inner.finished_at is None or inner.finished_at > record.runs[outer.id][0]["at"]:
            stories = f"{record.story(outer.id)}\n  and the inner one:{record.story(inner.id)}"
            yield f"{outer.id} began before {inner.id} below it had ended{stories}"


def nested_compensations(record):
    """Each compensation that ran, with each of a join below its own."""
    for join, _ in record.joins():
        for outer in _undos(record, join):
            yield from ((outer, it) for it in record.below(join.id) if it.role == "undo" and it.parent_id != join.id)


def _undos(record, join):
    return [it for it in record.children[join.id] if it.role == "undo" and it.id in record.runs]


def _may_fire_while_open(spec):
    return spec["kind"] == "open" and "deadline" in spec["rule"] and spec["rule"]["tolerate"] == "all"


def _outcome(record, branch, counts):
    return record.value(branch.id) if counts else {"failure": branch.id}


def _difference(given, right):
    if len(given) != len(right):
        return f"was given {len(given)} values for {len(right)} branches"
    wrong = (
        f"was given {a} for branch {at}, not {b}" for at, (a, b) in enumerate(zip(given, right, strict=True)) if a != b
    )
    return next(wrong, None)


def _named(join, spec):
    return f"{join.id} ({spec['path']}: {spec['kind']} {spec['rule']})"
