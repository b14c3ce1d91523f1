"""What is measured. Within a part, the systems take turns in every round."""

from contextlib import closing

from benchmarks.flow import flow
from benchmarks.keys import keys
from benchmarks.proxy import Proxy, RedisProxy
from benchmarks.workflows import workflows

BRANCHES, ITEMS, SINGLES, SMALL_JOINS = 5000, 100_000, 2000, 100
FIRST_FOUR = {"join": BRANCHES, "map": ITEMS, "singles": SINGLES, "small_joins": SMALL_JOINS}
SET_UPS = (", everyday", ", everyday at 1 ms", ", everyday with Django")


def _measure(bench, system, workloads, suffix="", **options):
    with bench.trial(system, **options) as run:
        for workload, size in workloads.items():
            bench.add(f"{system} {workload}{suffix}", run(workload, size))


def speed(bench):
    for _ in range(bench.rounds):
        _measure(bench, "vega", {"singles": SINGLES, "join": BRANCHES, "map": ITEMS, "observed_map": 20_000})
        _measure(bench, "chord", {"join": BRANCHES})
        _measure(bench, "celery_sql", {"singles": SINGLES})


def everyday(bench):
    """On loopback, with every answer of PostgreSQL and of Redis held back for 1 ms, and under Django."""
    with (
        closing(Proxy(bench.postgres.port, delay=0.001)) as proxy,
        closing(RedisProxy(bench.redis.port, delay=0.001)) as redis_proxy,
    ):
        set_ups = zip(SET_UPS, ({}, {"proxy": proxy, "redis_proxy": redis_proxy}, {"django": True}), strict=True)
        for suffix, options in list(set_ups) * bench.rounds:
            for system in ("vega", "chord"):
                _measure(bench, system, {"singles": 1000, "small_joins": SMALL_JOINS, "lateness": 5}, suffix, **options)
            _measure(bench, "floor", {"singles": 1000}, suffix, **options)
            for system in ("vega", "chord"):
                with bench.trial(system, processes=16, **options) as run:
                    run("slow_map", 100)
                    bench.add(f"{system} slow_map{suffix}", run("slow_map", 800))
    for _ in range(bench.rounds):
        _measure(bench, "vega", {"keyed_write": 10_000})


def awaiters(bench):
    with bench.trial("vega_async") as run:
        for name, value in run("awaiters", 2000).items():
            bench.add(f"2,000 coroutines, {name}", value)


def peers(bench):
    for _ in range(bench.rounds):
        _measure(bench, "vega", {"join": BRANCHES}, " beside peers")
        _measure(bench, "procrastinate_batch", {"join": BRANCHES})
        _measure(bench, "dbos_queue", {"join": BRANCHES})


def cancels(bench):
    for number in range(bench.rounds):
        depth = {"depth": 10_000} if number == 0 else {}
        _measure(bench, "vega", {"cancel_seen": 60, "cancel_tree": ITEMS, **depth})


def million(bench):
    """One map of a million, whose rows then make the full store."""
    full = bench.postgres.create()
    for size, database in ((ITEMS, None), (10 * ITEMS, full)):
        with bench.trial("vega", database) as run:
            for name, value in run("unmerged_map", size).items():
                bench.add(f"unmerged {size} {name}", value)
    bench.vacuum(full)
    order = {"singles": SINGLES, "small_joins": SMALL_JOINS, **FIRST_FOUR}
    for _ in range(bench.rounds):
        _measure(bench, "vega", order, " full", database=full)
        _measure(bench, "vega", order, " empty")
    bench.postgres.drop(full)


def distance(bench):
    with closing(Proxy(bench.postgres.port, delay=0.001)) as proxy:
        for _ in range(bench.rounds):
            _measure(bench, "vega", {"join": BRANCHES, "map": ITEMS}, " at 1 ms", proxy=proxy)


def costs(bench):
    with closing(Proxy(bench.postgres.port, delay=0)) as proxy, bench.trial("vega", proxy=proxy) as run:
        for workload, size in (("idle", 15), ("singles", SINGLES), ("join", BRANCHES), ("map", ITEMS)):
            round_trips, commits = proxy.round_trips, bench.commits()
            run(workload, size)
            bench.add(f"round trips, {workload}", (proxy.round_trips - round_trips) / size)
            bench.add(f"commits, {workload}", (bench.commits() - commits - 1) / size)
        bench.add("connections of a worker of two, and its caller", proxy.connections)


def crowd(bench):
    with bench.trial("vega", processes=32) as run:
        run("slow_map", 200)
        for _ in range(bench.rounds):
            bench.add("32 processes, items of 50 ms", run("slow_map", 1500))
            bench.add("32 processes, empty items", run("map", 4 * BRANCHES))


def upkeep(bench):
    with bench.trial("vega") as run:
        for workload, size in (("deadline_lateness", 20), ("hand_over", 10_000), ("recovery", 1)):
            bench.add(f"vega {workload}", run(workload, size))
        for name, value in run("backlog", ITEMS).items():
            bench.add(f"backlog of {ITEMS}, {name}", value)


def isolation(bench):
    """Each has a trial of its own, since a process's peak memory never falls."""
    sizes = {"keyed_map": 12_000, "keyed_map_on_sqlite": 12_000, "wide_deadline": 300_000, "large_values": 110}
    for workload, size in {**sizes, "deep_failure": 10_000}.items():
        with bench.trial("vega_isolation") as run:
            bench.add(f"vega {workload}", run(workload, size))


_OF_TASKS = (everyday, awaiters, speed, peers, cancels, million, distance, costs, crowd, upkeep, keys, isolation)
PARTS = {part.__name__: part for part in (*_OF_TASKS, workflows, flow)}
