"""Fills PostgreSQL, as the first release would have, with orders, a wide join and a long line for a key."""

import time

from sqlalchemy import text

from vega_celery.runtime import codec

# Orders of five rows each, the oldest first: a task, the join whose handle it returned, and three branches.
_ORDERS = """
INSERT INTO vega_tasks (id, name, kind, role, state, parent_id, root_id, stripe, branch, has_children, queue, label,
    phase, total, succeeded, attempt, epoch, worker, claim, created_at, started_at, finished_at)
SELECT md5(n::text)::uuid, (ARRAY['shop.fulfil', 'shop.invoice', 'shop.charge', 'shop.stock', 'shop.quote'])[part + 1],
    CASE part WHEN 1 THEN 'join' ELSE 'task' END, CASE WHEN part > 1 THEN 'branch' ELSE 'child' END, 'success',
    CASE WHEN part > 0 THEN md5((n - part + (part > 1)::int)::text)::uuid END, md5((n - part)::text)::uuid,
    n / 5 % 1024, CASE WHEN part > 1 THEN part - 2 END, part < 2, (ARRAY['celery', 'mail', 'payments'])[n / 5 % 3 + 1],
    CASE part WHEN 0 THEN convert_to('order ' || n / 5 || ' for Müller', 'UTF8') END,
    CASE part WHEN 1 THEN 'decided' END,
    3 * (part = 1)::int, 3 * (part = 1)::int, 1, 1, 'celery@worker-1', md5(n::text) || '/1234', at, at + 0.1, at + 1
FROM generate_series(0, :rows - 1) n,
    LATERAL (SELECT n % 5 AS part, :now - 600 - (:rows - n + n % 5) * 0.5 AS at) derived"""

_FAILURES = """
UPDATE vega_tasks SET state = 'error', error = :error, payload = :payload, options = '{}',
    cause_id = CASE WHEN branch IS NULL THEN md5(seq::text)::uuid::text END,
    succeeded = 2 * (kind = 'join')::int, failed = (kind = 'join')::int
WHERE (seq - 1) % 100 BETWEEN 50 AND 52"""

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
    """One order in twenty has failed, with the task and the join above it."""
    try:
        raise TimeoutError("the bank did not answer. " * 20)
    except TimeoutError as error:
        stored = {"error": codec.encode_error(error, "json"), "payload": codec.encode([[412], {}], "json")}
    given = {"now": time.time(), "rows": rows - width, "width": width, **stored}
    statements = (_ORDERS, _FAILURES, _JOIN, _BRANCHES, _COUNTS, _LINE, _EVENTS, _WORKER, "VACUUM ANALYZE")
    for statement in statements:
        vega.runtime.database.run(lambda connection, sql=statement: connection.execute(text(sql), given))
