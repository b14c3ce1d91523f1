"""No burst gets through a throttle or a pause, and flow control leaves nothing behind."""

from collections import defaultdict

from tests.chaos.flow import RATES

CLAIMS = ("running", "task:backup")
_ROUNDING = 1e-6


def throttles(record):
    for key, claims in throttled_claims(record).items():
        count, period = RATES[key]
        for (first, _), (last, task_id) in zip(claims, claims[count:], strict=False):
            if last - first < period - _ROUNDING:
                yield f"{count + 1} attempts of {key} began in {last - first:.3f} s{record.story(task_id)}"


def throttled_claims(record):
    """By key, each claim's time and task, in order. A workflow's wake-up is a later claim of the same attempt."""
    by_key = defaultdict(list)
    for row in record.rows.values():
        if row.throttle_key is not None:
            began = {it.attempt: it.at for it in reversed(record.events[row.id]) if it.what in CLAIMS}
            by_key[row.throttle_key] += [(at, row.id) for at in began.values()]
    return {key: sorted(claims) for key, claims in by_key.items()}


def pauses(record):
    for task_id, events in list(record.events.items()):
        for at in (it.at for it in events if it.what in CLAIMS):
            for began, ended in record.pauses:
                if began < at < ended:
                    yield f"{task_id} was claimed {at - began:.3f} s into a pause{record.story(task_id)}"


def flow_keys(record):
    """The other rules go by the keys in the rows."""
    for task_id, runs in record.runs.items():
        row, asked = record.rows[task_id], _asked_for(record, runs[0]["path"])
        if wrong := {
            it: getattr(row, it) for it in ("throttle_key", "fair_key") if asked.get(it) not in (None, getattr(row, it))
        }:
            yield f"{task_id} has {wrong}, and was started with {asked}"
    for row in record.rows.values():
        if row.fair_key is None and row.parent_id in record.rows and record.rows[row.parent_id].fair_key:
            yield f"{row.id} ({row.name}) has not inherited the fair key of {row.parent_id}"


def _asked_for(record, path):
    spec, above = record.specs.get(path, {}), record.specs.get(path.rpartition(".")[0], {})
    is_item = path.rpartition(".")[2].isdigit()
    return spec.get("options", {}) | spec.get("flow", {}) | (above.get("item_flow", {}) if is_item else {})


def lines(record):
    yield from (f"{table} has {count} rows left" for table, count in record.flow_left.items())


def met(record):
    rows = record.rows.values()
    held = [row for row in rows if any(it.what == "parked:coordinator" for it in record.events[row.id])]
    return {
        "throttled claims": sum(map(len, throttled_claims(record).values())),
        "throttled tasks that waited": sum(row.throttle_key is not None for row in held),
        "tasks with a fair key": sum(row.fair_key is not None for row in rows),
        "fair tasks that waited": sum(row.fair_key is not None for row in held),
        "pauses": len(record.pauses),
    }
