"""Celery with Redis as broker and result backend."""

import time

from celery import Celery, chord

from benchmarks import systems

app = Celery("chord", broker=systems.REDIS, backend=systems.REDIS)


@app.task
def item(number):
    return number


@app.task
def timed(number):
    return number, systems.now()


@app.task
def callback(numbers):
    return sum(numbers), systems.now()


@app.task
def nap(number):
    time.sleep(0.05)
    return number


@app.task
def slow(seconds):
    time.sleep(seconds)
    return systems.now()


def workers():
    return systems.celery_worker(__name__)


def join(size):
    return systems.rate_of_join(size, lambda: chord([item.s(n) for n in range(size)])(callback.s()).get(3600))


def singles(size):
    return systems.rate_of_singles(size, timed)


def small_joins(times):
    return systems.milliseconds_of_small_joins(times, join)


def slow_map(size):
    return systems.rate_of_join(size, lambda: chord([nap.s(n) for n in range(size)])(callback.s()).get(3600))


def lateness(times):
    return systems.milliseconds_late(times, slow)
