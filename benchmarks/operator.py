"""An operator's work on a full store: `python -m benchmarks.operator`. Exits 1 if a bound is not met.

It migrates the store while a writer works, times every page and look-up, and then resumes many runs and a wide map.
"""

import os
import platform
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from unittest.mock import patch

import click
import psycopg
from celery import Celery
from starlette.testclient import TestClient

from benchmarks.full_store import seed
from tests.support import servers
from tests.support.commands import invoke
from vega_celery import Vega
from vega_celery.store import migrate
from vega_celery.web import server

BOUND = 1.0
MEMORY_BOUND = 1.25
"""For ten times the work, or more."""
_ROUNDS = 3
_WRITE = """
WITH touched AS (UPDATE vega_tasks SET epoch = epoch WHERE seq = %s RETURNING id)
INSERT INTO vega_events (task_id, what, attempt, at) SELECT id, 'task:backup', 0, 0 FROM touched WHERE false"""


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def verdict(is_met):
    return "met" if is_met else "NOT MET"


def migration(vega, url, rows):
    """The writer changes orders' rows, which the migration fills in too, and needs the table of events."""
    with psycopg.connect(url, autocommit=True) as writer, ThreadPoolExecutor(1) as thread:
        migrating, waits = thread.submit(timed, vega.migrate), []
        while not migrating.done():
            waits.append(timed(partial(writer.execute, _WRITE, [len(waits) * 35 % rows + 1], prepare=False)))
            time.sleep(0.002)
    is_met = max(waits) <= BOUND
    longest = f"the longest of {len(waits):,} writes took {max(waits) * 1000:.0f} ms"
    print(f"\nThe migration took {migrating.result():.0f} s, and {longest}: {verdict(is_met)}")
    return is_met


def fetch(client, page):
    client.get(page).raise_for_status()


def calls(vega, url, width):
    (order,), (failed,) = vega.find(label="order 7 *"), vega.find(label="order 10 *")
    group = vega.errors(name="shop.charge")[0].id
    last = f"sync-{width // 10}"
    lists = ["", "q=order+7777", "q=nothing", "q=MULLER", "q=charge", "q=7777", "state=error&all=1", "queue=mail"]
    lists += ["name=shop.stock", "name=nothing", "label=*7777*", "error=bank", "unresolved=1&all=1", "since=1h"]
    lists += ["key=nothing", f"group={group}", "parent=wide&state=error", "q=7777&before=400000"]
    pages = [*(f"/?{query}" for query in lists), "/errors", "/errors?unresolved=1&q=7777", "/keys"]
    pages += [f"/tasks/{order.id}", "/tasks/wide", f"/tasks/{last}", "/cancel/wide", f"/resume/{failed.id}"]
    pages += ["/resume/failed-map", "/tasks/failed-map", f"/resume-all?group={group}", "/cancel-all?queue=celery"]
    names = {order.id: "ORDER", failed.id: "ORDER", group: "GROUP"}

    def title(words):
        for long, short in names.items():
            words = words.replace(long, short)
        return words

    for page in (*pages, "/metrics"):
        # The first page and the metrics each get an app that remembers nothing, as after a start.
        if page in ("/?", "/metrics"):
            client = TestClient(server.standalone(vega), "http://localhost")
        yield title(f"GET {page}"), partial(fetch, client, page)
        client.get("/metrics")  # waits for the first count of the store, which the runs page leaves running
    commands = [["ls"], ["ls", "--state", "error"], ["ls", "--label", "order 7 *"], ["ls", "--name", "*nothing*"]]
    commands += [["ls", "--count", "--search", "müller"], ["errors"], ["tree"], ["events"], ["why", last]]
    commands += [[name, it] for name in ("tree", "show", "events", "timeline", "why") for it in (order.id, "wide")]
    for command in (*commands, ["cancel", order.id]):
        yield title(f"vega {' '.join(command)}"), partial(invoke, "--database", url, *command)


def look_ups(vega, url, rows, width):
    print(f"\n| With {rows:,} rows | First, ms | Then, ms | |\n|---|---|---|---|")
    worst = 0
    for title, call in calls(vega, url, width):
        first, *later = (timed(call) for _ in range(1 + _ROUNDS))
        then = statistics.median(later)
        worst = max(worst, first, then)
        print(
            f"| `{title}` | {first * 1000:.0f} | {then * 1000:.0f} | {verdict(max(first, then) <= BOUND)} |", flush=True
        )
    return worst <= BOUND


def failed_map(vega, task, task_id, width):
    vega.map(task, range(width), task_id=task_id).cancel()


def command(url, *arguments):
    """The seconds that it takes, and its peak memory in MiB."""
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", _MEASURED, "--database", url, *arguments], stdout=subprocess.PIPE)
    *_, peak = child.communicate()[0].split()
    assert child.returncode == 0
    return time.perf_counter() - began, int(peak) / 1024


_MEASURED = """
import re, vega_celery.cli
vega_celery.cli.main(standalone_mode=False)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])"""


def resumes(vega, url, postgres):
    print("\n| Resumed | Seconds | Peak, MiB | Messages | |\n|---|---|---|---|---|")
    is_met = True
    waiting = "SELECT (SELECT count(*) FROM vega_parcels) + (SELECT count(*) FROM vega_tasks WHERE sent_at IS NOT NULL)"
    for pair in (
        (["--label", "order *010 *", "--yes"], ["--error", "bank", "--yes"]),
        (["small-map"], ["failed-map"]),
    ):
        peaks = []
        for arguments in pair:
            before = postgres.execute(waiting)[0][0], vega.count(roots=True), vega.count(state="queued")
            seconds, peak = command(url, "resume", *arguments)
            after = postgres.execute(waiting)[0][0], vega.count(roots=True), vega.count(state="queued")
            messages, runs, tasks = (new - old for old, new in zip(before, after, strict=True))
            peaks.append(peak)
            is_flat = peak <= MEMORY_BOUND * peaks[0]
            is_met &= is_flat
            what = f"{runs:,} runs" if runs > 1 else f"a map of {tasks:,}"
            print(f"| {what} | {seconds:.0f} | {peak:.0f} | {messages:,} | {verdict(is_flat)} |", flush=True)
    return is_met


@click.command()
@click.option("--rows", default=1_000_000, show_default=True, type=click.IntRange(100_000))
def main(rows):
    """The rows are orders. Beside them are a join of a tenth as many, a line for a key, and two cancelled maps."""
    with closing(servers.Postgres()) as postgres:
        url = postgres.start().url
        vega = Vega(Celery("shop", set_as_current=False, broker="memory://"), url)
        with patch.object(migrate, "REVISION", "0001"):
            seed(vega, rows + rows // 10, rows // 10)
        version = postgres.execute("SHOW server_version")[0][0]
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, PostgreSQL {version}")
        is_met = migration(vega, url, rows)
        resize = vega.task(name="media.resize")(resized)
        failed_map(vega, resize, "small-map", rows // 200)
        failed_map(vega, resize, "failed-map", rows // 20)
        postgres.execute("VACUUM ANALYZE")
        is_met &= look_ups(vega, url, vega.count(), rows // 10)
        is_met &= resumes(vega, url, postgres)
        vega.runtime.close()
    raise SystemExit(not is_met)


def resized(number):
    return number


if __name__ == "__main__":
    main()
