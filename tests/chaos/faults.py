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

WORKERS, PROCESSES = 3, 3


class Fault(NamedTuple):
    kind: str
    worker: str | None
    began: float
    ended: float


class Saboteur(threading.Thread):
    def __init__(self, site, random, pause, prelude):
        super().__init__(daemon=True)
        self.site, self.random, self.pause, self.prelude = site, random, pause, prelude
        self.lease = site.conf["vega_lease_seconds"]
        self.faults, self.done, self.error = [], threading.Event(), None
        self.workers = [self._new_worker() for _ in range(WORKERS)]
        self.exits, self._frozen = [], None
        for worker in self.workers:
            worker.wait_until_ready()

    def run(self):
        kinds = [self.kill_worker, self.kill_process, self.freeze, self.duplicate, self.drop]
        kinds += [self.restart_postgres, self.empty_redis, self.restart_redis, self.kill_process, self.freeze]
        try:
            while True:
                for kind in self.random.sample(kinds, len(kinds)):
                    if self.done.wait(self.random.uniform(0.3, 1.7) * self.pause):
                        return
                    self.replace_exited()
                    began, worker = time.time(), kind()
                    if worker is not False:
                        self.faults.append(Fault(kind.__name__, worker and worker.hostname(), began, time.time()))
        except BaseException as error:
            self.error = error

    def replace_exited(self):
        """Celery 5.7 exits if Redis goes while it holds a message. A supervisor would restart it."""
        for worker in [it for it in self.workers if it.container.status != "running"]:
            assert "restore_unacked" in worker.logs(), f"{worker.hostname()} died by itself"
            worker.kill()
            self.workers[self.workers.index(worker)] = self._new_worker()
            broker_went = max(fault.began for fault in self.faults if fault.kind == "restart_redis")
            self.exits.append(Fault("exit", worker.hostname(), broker_went, time.time()))

    def finish(self):
        self.done.set()
        self.join()
        if self._frozen is not None:
            self._frozen.join()
        if self.error is not None:
            raise self.error

    def _new_worker(self):
        return self.site.start_worker("--loglevel", "INFO", concurrency=PROCESSES, prelude=self.prelude, wait=False)

    def kill_worker(self):
        worker = self.workers.pop(self.random.randrange(len(self.workers)))
        worker.kill()
        self.workers.append(self._new_worker())
        return worker

    def kill_process(self):
        worker = self.random.choice(self.workers)
        pids = worker.pool_pids() if worker.ready() else []
        if not pids:
            return False
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            os.kill(self.random.choice(pids), signal.SIGKILL)
        return worker

    def freeze(self):
        if self._frozen is not None and self._frozen.is_alive():
            return False
        worker, began = self.random.choice(self.workers), time.time()

        def thaw():
            worker.thaw()
            self.faults.append(Fault("freeze", worker.hostname(), began, time.time()))

        worker.freeze()
        self._frozen = threading.Timer(self.lease * self.random.uniform(0.5, 2.2), thaw)
        self._frozen.start()
        return False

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

    def restart_postgres(self):
        self.site.postgres.stop()
        time.sleep(self.random.choice([0, 0, 0.5, self.lease * 1.2]))
        self.site.postgres.start()

    def empty_redis(self):
        with self.site.redis.client() as redis:
            redis.flushall()

    def restart_redis(self):
        self.site.redis.stop()
        time.sleep(self.random.choice([0, 1]))
        self.site.redis.start()
