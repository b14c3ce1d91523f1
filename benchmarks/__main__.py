import os
import platform
from contextlib import closing

import click

from benchmarks.bench import Bench
from benchmarks.parts import PARTS, SET_UPS
from benchmarks.workflows import PARK_SECONDS, PARKED
from tests.support import servers

# What is compared, with what, and the bound that it must keep.
TARGETS = [
    *(
        (f"{title}{set_up}", f"vega {name}{set_up}", f"chord {name}{set_up}" if is_ratio else None, sign, bound)
        for set_up in SET_UPS
        for title, name, is_ratio, sign, bound in (
            ("map of 800 items of 50 ms, against the chord", "slow_map", True, ">=", 0.95),
            ("ms by which get() is late", "lateness", False, "<=", 10),
            ("1,000 single tasks, against the Redis backend", "singles", True, ">=", 0.7),
            ("time of a three-branch join, against the chord", "small_joins", True, "<=", 1.4),
        )
    ),
    ("connections of 2,000 coroutines", "2,000 coroutines, connections", None, "<=", 3),
    ("threads that they add", "2,000 coroutines, threads added", None, "<=", 10),
    ("keyed items written a second", "vega keyed_write", None, ">=", 2000),
    ("wait_all of 5,000, against the chord", "vega join", "chord join", ">=", 1.0),
    ("map of 100,000, against the chord", "vega map", "chord join", ">=", 10),
    ("single tasks, against the SQL backend", "vega singles", "celery_sql singles", ">=", 2),
    ("ms until a body sees a cancel, p95", "vega cancel_seen", None, "<=", 50),
    ("seconds to cancel a tree of 100,000", "vega cancel_tree", None, "<=", 5),
    ("time for each item, 1,000,000 against 100,000", "unmerged 1000000 each", "unmerged 100000 each", "<=", 1.3),
    *(
        (f"{name}, full store against empty", f"vega {name} full", f"vega {name} empty", ">=", 0.8)
        for name in ("join", "map", "singles")
    ),
    ("time of a three-branch join, full against empty", "vega small_joins full", "vega small_joins empty", "<=", 1.2),
    ("start at depth 10,000 against depth 1", "vega depth", None, "<=", 2),
    ("ms by which a deadline is late, at worst", "vega deadline_lateness", None, "<=", 1000),
    ("hand-over with 10,000 waiters against 10", "vega hand_over", None, "<=", 1.5),
    *(
        (f"a key's 2,000th task against its first, {name}", f"hot key under a snapshot, {name}", None, "<=", 1.15)
        for name in ("0 waiters", "100 waiters")
    ),
    ("a keyed join's 500th branch in line against its first", "line in a keyed open join", None, "<=", 1.3),
    ("seconds until a dead worker's task runs again", "vega recovery", None, "<=", 20),
    ("MB of the caller, map of 1,000,000", "unmerged 1000000 caller", None, "<=", 200),
    ("MB of a worker process, map of 1,000,000", "unmerged 1000000 worker", None, "<=", 200),
    ("ms of the slowest start beside a keyed map of 12,000", "vega keyed_map", None, "<=", 200),
    ("the same on SQLite", "vega keyed_map_on_sqlite", None, "<=", 200),
    ("MB of a worker process, deadline on a map of 300,000", "vega wide_deadline", None, "<=", 200),
    ("MB of a worker process, 110 branches of 10 MB", "vega large_values", None, "<=", 200),
    ("kB of the largest error, failure at depth 10,000", "vega deep_failure", None, "<=", 10),
    ("steps a second, against DBOS", "vega steps a second", "dbos steps a second", ">=", 1),
    ("time of a wake-up, p50, against DBOS", "vega wake-up p50", "dbos wake-up p50", "<=", 2.5),
    ("ms to replay 1,000 steps", "vega replay of steps", None, "<=", 100),
    ("ms to replay 1,000 mixed calls", "vega replay of a mix", None, "<=", 100),
    *(
        (name, name, None, sign, bound)
        for name, sign, bound in (
            ("most claims in a second at 100/s", "<=", 100),
            ("% used of 100/s", ">=", 90),
            ("begun for each process before a newcomer, singles", "<=", 10),
            ("begun for each process before a newcomer, a map", "<=", 10),
            ("% by which a tenant of 1,000 is off its share, at worst", "<=", 10),
            ("rows that a release could read, 10,000 idle keys", "<=", 0),
            ("rows left of them after pruning", "<=", 0),
        )
    ),
    ("one tenant alone, against no fair key", "tasks of 50 ms, a fair key", "tasks of 50 ms, no fair key", ">=", 0.9),
    *(
        (
            f"statements of a release, {many} against {few}",
            *(f"statements of a release, {it}" for it in (many, few)),
            "<=",
            1,
        )
        for many, few in (
            ("100,000 waiters", "100 waiters"),
            ("10,000 keys", "10 keys"),
            ("10 keys beside 10,000 throttled", "10 keys"),
        )
    ),
]

# Comparisons that have no bound.
RATIOS = [
    *(
        (f"three bare commits a task{it}, against the Redis backend", f"floor singles{it}", f"chord singles{it}")
        for it in SET_UPS
    ),
    ("time of a wake-up, p95, against DBOS", "vega wake-up p95", "dbos wake-up p95"),
    *(
        (f"time of a wake-up by name, {share}, against DBOS", f"vega wake-up by name {share}", f"dbos wake-up {share}")
        for share in ("p50", "p95")
    ),
    *(
        (f"time of a replay of {case}, against DBOS", f"vega replay of {case}", f"dbos replay of {case}")
        for case in ("steps", "a mix")
    ),
    *(
        (f"{name}, all parked against none", f"vega, all parked: {name}", f"vega, none parked: {name}")
        for name in ("threads", "MB", "idle statements", "idle database ms", "wake-up p50", "wake-up p95")
    ),
    *(
        (f"{name} of {peer}, all waiting against none", f"{peer}, all waiting: {name}", f"{peer}, none waiting: {name}")
        for peer in ("dbos", "dbos async")
        for name in ("threads", "MB")
    ),
]


@click.command()
@click.option("--rounds", default=5, show_default=True)
@click.option(
    "--parked",
    default=PARKED,
    show_default=True,
    type=click.IntRange(0),
    help="How many workflows the part `workflows` parks. 0 leaves that out.",
)
@click.option(
    "--park-seconds",
    default=PARK_SECONDS,
    show_default=True,
    type=click.IntRange(0),
    help="How long the workers get to park them. The rest are copied in SQL.",
)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(rounds, parked, park_seconds, parts):
    """Runs the named parts, or all. Rates are tasks a second, and times are milliseconds."""
    with closing(servers.Postgres(durable=True)) as postgres, closing(servers.Redis()) as redis:
        bench = Bench(postgres.start(), redis.start(), rounds, parked, park_seconds)
        for name in parts or PARTS:
            PARTS[name](bench)
        version = postgres.execute("SHOW server_version")[0][0]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, PostgreSQL {version}\n")
    print("| Measure | Median (least to most) |\n|---|---|")
    for name in bench.samples:
        print(f"| {name} | {bench.spread(name)} |")
    print("\n| Target | Result | Must be | |\n|---|---|---|---|")
    for title, ours, theirs, sign, bound in TARGETS:
        if ours in bench.samples:
            value = bench.median(ours) / (bench.median(theirs) if theirs else 1)
            is_met = value >= bound if sign == ">=" else value <= bound
            print(f"| {title} | {value:.3g} | {sign} {bound} | {'met' if is_met else 'NOT MET'} |")
    if ratios := [ratio for ratio in RATIOS if ratio[1] in bench.samples]:
        print("\n| Comparison | Ratio |\n|---|---|")
        for title, ours, theirs in ratios:
            print(f"| {title} | {bench.median(ours) / bench.median(theirs):.3g} |")


if __name__ == "__main__":
    main()
