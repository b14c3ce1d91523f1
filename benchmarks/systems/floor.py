"""Celery with no result backend, and the least that a durable lifecycle adds: three commits to a narrow table."""

import os
from functools import cache

import psycopg
from celery import Celery, uuid

from benchmarks import systems
from benchmarks.systems import waiters

app = Celery("floor", broker=systems.REDIS)


@cache
def _cursor(_pid, _statement):
    return _connection(_pid).cursor()


@cache
def _connection(_pid):
    return psycopg.connect(systems.DATABASE, autocommit=True)


def _execute(statement, *parameters):
    return _cursor(os.getpid(), statement).execute(statement, parameters)


@app.task(bind=True)
def timed(self, number):
    _execute("UPDATE tasks SET state = 'running' WHERE id = %s", self.request.id)
    _execute("UPDATE tasks SET state = 'success', at = %s WHERE id = %s", systems.now(), self.request.id)


def prepare():
    _execute("CREATE TABLE tasks (id text PRIMARY KEY, state text, at float8)")


def workers():
    return systems.celery_worker(__name__)


def singles(size):
    began = systems.now()
    for number in range(size):
        task_id = uuid()
        _execute("INSERT INTO tasks VALUES (%s, 'queued')", task_id)
        timed.apply_async([number], task_id=task_id)
    waiters.await_count("SELECT count(*) FROM tasks WHERE at IS NULL", 0)
    return size / (_execute("SELECT max(at) FROM tasks").fetchone()[0] - began)
