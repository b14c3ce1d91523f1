"""Celery with its SQL result backend, recording each task's start."""

from celery import Celery

from benchmarks import systems

app = Celery("celery_sql", broker=systems.REDIS, backend=f"db+{systems.PSYCOPG}")
app.conf.task_track_started = True


@app.task
def timed(number):
    return number, systems.now()


def prepare():
    assert app.AsyncResult("makes the tables").state == "PENDING"


def workers():
    return systems.celery_worker(__name__)


def singles(size):
    return systems.rate_of_singles(size, timed)
