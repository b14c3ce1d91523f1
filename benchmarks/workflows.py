"""Workflows beside DBOS: steps, wake-ups, replays, and what waiting workflows cost."""

STEPS, WAKE_UPS, REPLAYED = 2000, 200, 1000
PARKED, PARK_SECONDS, WAITING_ON_DBOS, IDLE_SECONDS = 100_000, 300, 2000, 15


def workflows(bench):
    for number in range(bench.rounds):
        for system in ("vega", "dbos"):
            with bench.trial(f"{system}_workflows") as run:
                for workload, size in (("steps", STEPS), ("wake_ups", WAKE_UPS), ("replays", REPLAYED)):
                    _add(bench, system, run(workload, size))
                if system == "vega" and number == 0:
                    _add(bench, system, run("replay_statements", REPLAYED))
    if bench.parked:
        _parked_on_vega(bench)
        _waiting_on_dbos(bench, "dbos", "park")
        _waiting_on_dbos(bench, "dbos async", "park_async")


def _parked_on_vega(bench):
    with bench.trial("vega_workflows") as run:
        _add(bench, "vega, none parked:", run("wake_ups", WAKE_UPS) | run("at_rest", IDLE_SECONDS))
        _add(bench, "vega, all parked:", run("park", [bench.parked, bench.park_seconds]))
        _add(bench, "vega, all parked:", run("wake_ups", WAKE_UPS) | run("at_rest", IDLE_SECONDS))


def _waiting_on_dbos(bench, title, workload):
    size = min(WAITING_ON_DBOS, bench.parked)
    with bench.trial("dbos_workflows") as run:
        run("steps", 1)
        _add(bench, f"{title}, none waiting:", run("at_rest", 0))
        run(workload, size)
        _add(bench, f"{title}, all waiting:", {"workflows": size} | run("at_rest", 0))


def _add(bench, prefix, figures):
    for name, value in figures.items():
        bench.add(f"{prefix} {name}", value)
