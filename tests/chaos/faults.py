"""Breaks only the workers and servers that the run started."""

import json
import os
import signal
import threading
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import psutil
import psycopg

from tests.chaos.fleet import (
    PLACES,
    PLAIN,
    PROXIED,
    SOFT,
    Fleet,
    Silence,
    exits_within,
    is_ready,
    is_up,
    log_stacks,
    lost_its_broker,
)

KINDS = (
    *("kill_worker", "kill_process", "freeze", "warm_deploy", "cold_deploy", "soft_deploy"),
    *("duplicate", "drop", "empty_redis", "restart_redis", "restart_postgres", "stall", "silence"),
)
LOSSES = ("kill_worker", "kill_process", "freeze", "silence", "exit")
INTERRUPTIONS = (*LOSSES, "cold_deploy", "soft_deploy")
PATIENCE = 15
"""The leases that a worker has to exit when it is told to, or to get over silent connections."""


class Fault(NamedTuple):
    kind: str
    worker: str | None
    began: float
    ended: float


class Saboteur(threading.Thread):
    """Each kind of fault is a method. It returns the worker that it hit, None, or False if it cannot be done now."""

    def __init__(self, site, proxy, random, pause, prelude):
        super().__init__(daemon=True)
        self.site, self.proxy, self.random, self.pause = site, proxy, random, pause
        self.lease = site.conf["vega_lease_seconds"]
        self.faults, self.exits, self.problems = [], [], []
        self.done, self.error, self.unmet = threading.Event(), None, set(KINDS)
        self.fleet = Fleet(site, proxy, prelude)
        self._thawing = self._frozen = self._silence = None

    def run(self):
        kinds, coming = [*KINDS, "kill_process", "freeze"], []
        try:
            while not self.done.wait(self.random.uniform(0.3, 1.7) * self.pause):
                self.supervise()
                coming = coming or self.random.sample(kinds, len(kinds))
                kind, began = coming.pop(0), time.time()
                if (worker := getattr(self, kind)()) is not False:
                    self.unmet.discard(kind)
                    if kind != "freeze":
                        self._note(kind, worker, began)
                elif kind in self.unmet:
                    coming.append(kind)
        except BaseException as error:
            self.error = error

    def supervise(self):
        for worker in [it for it in self.fleet.workers if not is_up(it)]:
            if not self._note_if_broker_lost(worker):
                self._give_up(worker, "died by itself")
            worker.kill()
            self.fleet.replace(worker)
        if (silence := self._silence) is None:
            return
        if silence.worker not in self.fleet.workers or not (stuck := silence.what_is_stuck()):
            self._silence = None
        elif time.time() - silence.began > PATIENCE * self.lease:
            self._give_up(silence.worker, f"{stuck}, {PATIENCE} leases after its connections went silent")
            self.fleet.replace(silence.worker)
            self._silence = None

    def finish(self):
        self.done.set()
        self.join()
        if self._thawing is not None:
            self._thawing.join()
        if self.error is not None:
            raise self.error
        while self._silence is not None:
            time.sleep(0.5)
            self.supervise()

    def _note(self, kind, worker, began):
        self.faults.append(Fault(kind, worker and worker.hostname(), began, time.time()))

    def _note_if_broker_lost(self, worker):
        restarts = [fault.began for fault in self.faults if fault.kind == "restart_redis"]
        if has_lost := bool(restarts) and lost_its_broker(worker):
            self.exits.append(Fault("exit", worker.hostname(), max(restarts), time.time()))
        return has_lost

    def _give_up(self, worker, problem):
        self.problems.append(f"workers: {worker.hostname()} {problem}; see the end of {worker.name()}.log")
        if is_up(worker):
            log_stacks(worker)
        began = time.time()
        worker.kill()
        self.exits.append(Fault("exit", worker.hostname(), began, time.time()))

    def _pick(self, places=PLACES, must_serve=False):
        """Never a worker with silent connections, which has to get over them by itself."""
        workers = [self.fleet.workers[place] for place in self.random.sample(places, len(places))]
        workers = [it for it in workers if self._silence is None or it is not self._silence.worker]
        return next((it for it in workers if not must_serve or (it is not self._frozen and is_ready(it))), False)

    def kill_worker(self):
        worker = self._pick()
        worker.kill()
        self.fleet.replace(worker)
        return worker

    def kill_process(self):
        worker = self._pick()
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if is_ready(worker) and (pids := worker.pool_pids()):
                os.kill(self.random.choice(pids), signal.SIGKILL)
                return worker
        return False

    def freeze(self):
        """Other faults go on meanwhile, so it is noted at the thaw."""
        if self._frozen is not None:
            return False
        worker, began = self._pick(), time.time()

        def thaw():
            worker.thaw()
            self._note("freeze", worker, began)
            self._frozen = None

        worker.freeze()
        self._frozen, self._thawing = worker, threading.Timer(self.lease * self.random.uniform(0.5, 2.2), thaw)
        self._thawing.start()
        return worker

    def warm_deploy(self):
        return self._deploy(PLACES, signal.SIGTERM)

    def cold_deploy(self):
        return self._deploy([PROXIED, PLAIN], signal.SIGQUIT)

    def soft_deploy(self):
        return self._deploy([SOFT], signal.SIGQUIT)

    def _deploy(self, places, how):
        """No other fault begins until the worker has left, so it can always reach the store."""
        if worker := self._pick(places, must_serve=True):
            os.kill(worker.pid, how)
            self.fleet.replace(worker)
            if not exits_within(worker, PATIENCE * self.lease):
                self._give_up(worker, f"had not exited {PATIENCE} leases after {how.name}")
            self._note_if_broker_lost(worker)
        return worker

    def _messages(self, redis):
        """Those in the queue, and those that workers hold."""
        held = [json.dumps(json.loads(entry)[0]) for entry in redis.hvals("unacked")]
        return redis.lrange("celery", 0, 200) + held

    def duplicate(self):
        with self.site.redis.client() as redis:
            found = self._messages(redis)
            for raw in self.random.sample(found, min(len(found), 20)):
                message = json.loads(raw)
                message["properties"]["delivery_tag"] = str(uuid.uuid4())
                self.random.choice([redis.lpush, redis.rpush])("celery", json.dumps(message))
        return None if found else False

    def drop(self):
        with self.site.redis.client() as redis:
            found = redis.lrange("celery", 0, 200)
            dropped = sum(redis.lrem("celery", 1, raw) for raw in self.random.sample(found, min(len(found), 20)))
        return None if dropped else False

    def empty_redis(self):
        with self.site.redis.client() as redis:
            redis.flushall()

    def restart_redis(self):
        self.site.redis.stop()
        time.sleep(self.random.choice([0, 1]))
        self.site.redis.start()

    def restart_postgres(self):
        self.site.postgres.stop()
        time.sleep(self.random.choice([0, 0, 0.5, self.lease * 1.2]))
        self.site.postgres.start()

    def stall(self):
        """Reads go on, and every other time so do heartbeats. A wait for the lock holds up writers too."""
        until = time.monotonic() + self.lease * self.random.choice([0.9, 0.9, 1.3, 3])
        spared = self.random.choice(["", "vega_workers"])
        listing = "SELECT tablename FROM pg_tables WHERE starts_with(tablename, 'vega_') AND tablename <> %s"
        tables = ", ".join(name for (name,) in self.site.postgres.execute(listing, spared))
        while (left := until - time.monotonic()) > 0:
            refusals = psycopg.errors.DeadlockDetected, psycopg.errors.QueryCanceled
            with suppress(*refusals), psycopg.connect(self.site.postgres.url) as session:
                session.execute(f"SET statement_timeout = {int(left * 1000) + 1}")
                session.execute(f"LOCK TABLE {tables} IN EXCLUSIVE MODE")
                time.sleep(max(0, until - time.monotonic()))

    def silence(self):
        if worker := self._pick([PROXIED], must_serve=True):
            self.proxy.silence()
            self._silence = Silence(self.site, worker)
        return worker
