"""A site is one store and one broker, with the app that uses them and the workers that a test started."""

import gc
import importlib
import re
import uuid
from pathlib import Path

from celery import Celery
from celery.backends.redis import ResultConsumer
from sqlalchemy import create_engine, make_url, text

from tests.support import current, probe
from tests.support.waits import until
from vega_celery import State, Vega

UNFINISHED = [state for state in State if not state.is_final]


def close_app(app):
    if hasattr(app, "vega"):
        app.vega.runtime.close()
    if str(app.conf.result_backend).startswith("redis"):
        # A result that is collected later would wait for the Redis that has gone. Each thread has its own consumer.
        for consumer in [it for it in gc.get_objects() if type(it) is ResultConsumer and it.app is app]:
            consumer.cancel_for = lambda task_id: None
            consumer.stop()
    app.close()


class Site:
    def __init__(self, folder, modules, conf):
        """`conf` is Celery's configuration, with `vega_database_url`. `modules` define the tasks."""
        self.folder, self.modules, self.conf = Path(folder), ["tests.support.stock", *modules], dict(conf)
        self.workers = []
        self._app, self._excused = None, set()
        (self.folder / "probe").mkdir(parents=True, exist_ok=True)

    @property
    def url(self):
        return self.conf["vega_database_url"]

    @property
    def is_postgres(self):
        return self.url.startswith("postgres")

    @property
    def app(self):
        if self._app is None:
            self._app = self._build()
        return self._app

    @property
    def vega(self):
        return self.app.vega

    def configure(self, **conf):
        """Changes the settings for a new app, and for workers started from now on."""
        self._close_app()
        self.conf.update(conf)
        self.activate()

    def activate(self):
        current.site = self
        self.app.set_current()

    def start_worker(self, *arguments, concurrency=4, pool="prefork", prelude=None, wait=True, **conf):
        """A real worker in its own process group. `prelude` is a module-level function that it calls first."""
        from tests.support.workers import Worker

        options = ["--concurrency", str(concurrency), "--pool", pool, *arguments]
        worker = Worker(self, f"w{len(self.workers)}", options, {**self.conf, **conf}, prelude)
        self.workers.append(worker)
        return worker.wait_until_ready() if wait else worker

    def engine(self, **options):
        """An engine such as the application's own."""
        url = make_url(self.url)
        return create_engine(url.set(drivername="postgresql+psycopg") if self.is_postgres else url, **options)

    def sql(self, statement, **parameters):
        def work(connection):
            result = connection.execute(text(statement), parameters)
            return result.all() if result.returns_rows else None

        return self.vega.runtime.database.run(work)

    def take_messages(self, queue="celery"):
        """Removes the queue's messages from the broker, and returns them."""
        with self.app.connection_for_write() as connection:
            bound = self.app.amqp.queues[queue](connection.default_channel)
            bound.declare()
            return list(iter(lambda: bound.get(no_ack=True), None))

    def deliver(self, message, queue="celery", **changes):
        """Publishes a message that was taken. `changes` may replace `body`, `headers` or `content_type`."""
        parts = {name: getattr(message, name) for name in ("body", "headers", "content_type", "content_encoding")}
        with self.app.connection_for_write() as connection:
            connection.Producer().publish(**{**parts, **changes}, exchange="", routing_key=queue)

    def queue_length(self, queue="celery"):
        with self.app.connection_for_write() as connection:
            return self.app.amqp.queues[queue](connection.default_channel).queue_declare().message_count

    def settle_down(self):
        """Between tests that share a worker: ends what is left, and checks the store."""

        def is_quiet():
            unfinished = self.vega.find(state=UNFINISHED, limit=None)
            for snapshot in unfinished:
                self.vega.handle(snapshot.id).cancel()
            return not unfinished

        findings = self.vega.check()
        probe.release(probe.EVERY_GATE)
        until(is_quiet, lambda: f"these to stop: {self.vega.find(state=UNFINISHED)}")
        probe.empty()
        assert findings == []

    def rescues(self):
        """What the workers' upkeep has rescued, as each task's id and the reason, but for what was excused."""
        found = (it for worker in self.workers for it in re.findall(r"Rescued task (.*): (.*)", worker.logs()))
        return [it for it in found if it[0] not in self._excused]

    def excuse(self):
        """Leaves the tasks so far out of `rescues`, also if they are rescued during a later test."""
        self._excused |= {task_id for task_id, _ in self.rescues()}
        self._excused |= {task_id for (task_id,) in self.sql("SELECT id FROM vega_tasks")}

    def close(self):
        for worker in self.workers:
            worker.teardown()
        self._close_app()

    def _close_app(self):
        if self._app is not None:
            close_app(self._app)
        self._app = None

    def _build(self):
        for module in self.modules:
            importlib.import_module(module)
        app = Celery(self.conf.get("app_name", "site"), set_as_current=False)
        app.conf.update(self.conf)
        vega = Vega(app)
        for function, tracked, options in current.definitions:
            if function.__module__ in self.modules:
                decorator = vega.workflow if tracked == "workflow" else vega.task if tracked else app.task
                decorator(shared=False, **options)(function)
        return app


def embedded_conf(folder):
    return {
        "vega_database_url": f"sqlite:///{folder}/store.sqlite3",
        "broker_url": f"sqlite:///{folder}/broker.sqlite3",
        "broker_transport": "vega_celery.sqlite_broker:Transport",
        **COMMON,
    }


def served_conf(database_url, redis_url, shared_redis=False):
    prefix = {"broker_transport_options": {"global_keyprefix": f"{uuid.uuid4().hex}:"}} if shared_redis else {}
    return {"vega_database_url": database_url, "broker_url": redis_url, **prefix, **COMMON}


COMMON = {"worker_lost_wait": 0.2, "worker_proc_alive_timeout": 30, "broker_connection_retry_on_startup": True}
