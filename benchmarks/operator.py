"""Times every page and command on a full store: `python -m benchmarks.operator`. Exits 1 if one takes over a second."""

import os
import platform
import statistics
import time
from contextlib import closing
from functools import partial

import click
from celery import Celery
from sqlalchemy import text
from starlette.testclient import TestClient

from tests.support import servers
from tests.support.commands import invoke
from vega_celery import Vega
from vega_celery.web import server

BOUND = 1.0
_ROUNDS = 3

# Orders of five rows each, the oldest first: a task, the join whose handle it returned, and three branches.
_ORDERS = """
INSERT INTO vega_tasks (id, name, kind, role, state, parent_id, root_id, stripe, branch, has_children, queue, label,
    phase, total, succeeded, attempt, epoch, worker, claim, created_at, started_at, finished_at)
SELECT md5(n::text)::uuid, (ARRAY['shop.fulfil', 'shop.invoice', 'shop.charge', 'shop.stock', 'shop.quote'])[part + 1],
    CASE part WHEN 1 THEN 'join' ELSE 'task' END, CASE WHEN part > 1 THEN 'branch' ELSE 'child' END, 'success',
    CASE WHEN part > 0 THEN md5((n - part + (part > 1)::int)::text)::uuid END, md5((n - part)::text)::uuid,
    n / 5 % 1024, CASE WHEN part > 1 THEN part - 2 END, part < 2, (ARRAY['celery', 'mail', 'payments'])[n / 5 % 3 + 1],
    CASE part WHEN 0 THEN ('order ' || n / 5)::bytea END, CASE part WHEN 1 THEN 'decided' END,
    3 * (part = 1)::int, 3 * (part = 1)::int, 1, 1, 'celery@worker-1', md5(n::text) || '/1234', at, at + 0.1, at + 1
FROM generate_series(0, :rows - 1) n,
    LATERAL (SELECT n % 5 AS part, :now - 600 - (:rows - n + n % 5) * 0.5 AS at) derived"""

# Half-way through, with a few failures and stragglers.
_JOIN = """
INSERT INTO vega_tasks (id, name, kind, state, root_id, stripe, has_children, label, phase, plan, total, created_at)
VALUES ('wide', 'vega.map', 'join', 'parked:deps', 'wide', 1, true, 'thumbnails', 'waiting', '{"tolerate": null}',
    :width, :now - 500)"""
_BRANCHES = """
INSERT INTO vega_tasks (id, name, role, state, parent_id, root_id, stripe, branch, queue, attempt, epoch, live_epoch,
    worker_id, worker, sent_at, error, created_at, started_at, finished_at)
SELECT md5('branch' || n)::uuid, 'media.resize', 'branch', state, 'wide', 'wide', 1, n, 'celery', began::int,
    began::int, CASE state WHEN 'running' THEN 1 END, CASE state WHEN 'running' THEN 'w1' END,
    CASE WHEN began THEN 'celery@worker-1' END, CASE state WHEN 'queued' THEN :now - 500 END,
    CASE state WHEN 'error' THEN '{"module":"builtins","type":"OSError","message":"truncated image"}'::bytea END,
    :now - 500, CASE WHEN began THEN at END, CASE WHEN state IN ('success', 'error') THEN at + 1 + n * 7 % 19 END
FROM generate_series(0, :width - 1) n, LATERAL (
    SELECT n < :width / 2 AS began, :now - 499 + 900.0 * n / :width AS at, CASE
        WHEN n >= :width / 2 THEN 'queued' WHEN n % (:width / 7) = 999 THEN 'running'
        WHEN n % (:width / 9) = 500 THEN 'error' ELSE 'success' END AS state) derived"""
_COUNTS = """
UPDATE vega_tasks SET (succeeded, failed) = (
    SELECT count(*) FILTER (WHERE state = 'success'), count(*) FILTER (WHERE state = 'error')
    FROM vega_tasks WHERE parent_id = 'wide') WHERE id = 'wide'"""
_LINE = """
INSERT INTO vega_tasks (id, name, state, root_id, stripe, queue, key, key_turn, key_slot, sent_at, created_at)
SELECT 'sync-' || n, 'crm.sync', CASE n WHEN 0 THEN 'queued' ELSE 'parked:coordinator' END, 'sync-' || n, 2, 'crm',
    'sync-example.com', n, CASE n WHEN 0 THEN 0 END, CASE n WHEN 0 THEN :now END, :now - 100
FROM generate_series(0, :width / 10) n"""
_EVENTS = """
INSERT INTO vega_events (task_id, what, attempt, at)
SELECT id, what, tried, at FROM vega_tasks, LATERAL (VALUES
    ('idle', 0, created_at), (CASE WHEN attempt > 0 THEN 'queued' ELSE state END, 0, created_at),
    ('running', 1, started_at), (state, 1, finished_at)) history (what, tried, at)
WHERE at IS NOT NULL"""
_WORKER = """INSERT INTO vega_workers VALUES ('w1', 'celery@worker-1', '["celery", "mail"]', :now, :now + 86400)"""


def seed(vega, rows, width):
    given = {"now": time.time(), "rows": rows - width, "width": width}
    statements = (_ORDERS, _JOIN, _BRANCHES, _COUNTS, _LINE, _EVENTS, _WORKER, "VACUUM ANALYZE")
    for statement in statements:
        vega.runtime.database.run(lambda connection, sql=statement: connection.execute(text(sql), given))


def timed(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def fetch(client, page):
    client.get(page).raise_for_status()


def calls(vega, url, width):
    (order,) = vega.find(label="order 7")
    last = f"sync-{width // 10}"
    pages = ["/", "/?q=order+7777", "/?q=nothing", "/?state=error&all=1", "/?queue=mail", "/?parent=wide&state=error"]
    pages += [f"/tasks/{order.id}", "/tasks/wide", f"/tasks/{last}", "/cancel/wide", "/resume/wide", "/metrics"]
    for page in pages:
        # The runs page and the metrics each get an app that remembers nothing, as after a start.
        if page in ("/", "/metrics"):
            client = TestClient(server.standalone(vega), "http://localhost")
        yield f"GET {page.replace(order.id, 'ORDER')}", partial(fetch, client, page)
        client.get("/metrics")  # waits for the first count of the store, which the runs page leaves running
    commands = [["ls"], ["ls", "--state", "error"], ["ls", "--label", "order 7"], ["ls", "--name", "*nothing*"]]
    commands += [["tree"], ["events"], ["why", last]]
    commands += [[name, it] for name in ("tree", "show", "events", "timeline", "why") for it in (order.id, "wide")]
    commands += [["cancel", order.id], ["clear", "mail"]]
    for command in commands:
        title = " ".join(command).replace(order.id, "ORDER")
        yield f"vega {title}", partial(invoke, "--database", url, *command)


@click.command()
@click.option("--rows", default=1_000_000, show_default=True, type=click.IntRange(100_000))
def main(rows):
    """A tenth of the rows are one join, and a hundredth more wait for one key."""
    with closing(servers.Postgres()) as postgres:
        url = postgres.start().url
        vega = Vega(Celery("shop", set_as_current=False), url)
        seed(vega, rows, rows // 10)
        version = postgres.execute("SHOW server_version")[0][0]
        print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, PostgreSQL {version}")
        print(f"\n| With {rows:,} rows | First, ms | Then, ms | |\n|---|---|---|---|")
        worst = 0
        for title, call in calls(vega, url, rows // 10):
            first, *later = (timed(call) for _ in range(1 + _ROUNDS))
            then = statistics.median(later)
            worst = max(worst, first, then)
            verdict = "met" if max(first, then) <= BOUND else "NOT MET"
            print(f"| `{title}` | {first * 1000:.0f} | {then * 1000:.0f} | {verdict} |", flush=True)
        vega.runtime.close()
    raise SystemExit(worst > BOUND)


if __name__ == "__main__":
    main()
