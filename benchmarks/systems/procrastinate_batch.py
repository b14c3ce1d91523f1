"""Procrastinate, which has no join and keeps no results: a batch is deferred, and timed until its last job ends."""

import sys
import time

import procrastinate
import psycopg

from benchmarks import systems

app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=systems.DATABASE))


@app.task(name="item")
async def item(number):
    return number


def prepare():
    with app.open():
        app.schema_manager.apply_schema()


def workers():
    return [[sys.executable, "-m", "procrastinate", "--app", f"{__name__}.app", "worker"]] * systems.PROCESSES


def join(size):
    with app.open(), psycopg.connect(systems.DATABASE, autocommit=True) as connection:
        began = systems.now()
        ids = item.batch_defer(*({"number": number} for number in range(size)))
        while connection.execute("SELECT 1 FROM procrastinate_jobs WHERE status IN ('todo', 'doing') LIMIT 1").rowcount:
            time.sleep(0.05)
        seconds = systems.now() - began
        succeeded = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'succeeded' AND id = ANY(%s)"
        assert connection.execute(succeeded, [ids]).fetchone() == (size,)
    return size / seconds
