"""Prometheus metrics, read from the store.

Gauges describe the rows as they are. Counters and histograms add up the events since this collector's first scrape,
each event once, so pruning never lowers them.
"""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from vega_celery.app.vega import Vega
from vega_celery.inspection import fleet
from vega_celery.lifecycle.events import JOIN_REDUNDANT
from vega_celery.lifecycle.flow import HeldBy
from vega_celery.lifecycle.states import FINAL, WAITING, State
from vega_celery.store.database import Database
from vega_celery.store.flow import pauses
from vega_celery.store.reads import flow, metrics, overview
from vega_celery.store.reads.census import Census
from vega_celery.store.reads.task_reads import Found

_EVENTS_PER_QUERY = 20_000
_CATCH_UP_SECONDS = 3
_BY_TASK = ["queue", "name"]
_COUNTERS = {
    "finished": ("Tasks that reached a final state.", [*_BY_TASK, "state"]),
    "retries": ("Attempts that asked for a retry.", _BY_TASK),
    "recoveries": ("Tasks queued again after their worker was lost.", _BY_TASK),
    "redundant_signals": ("Late, duplicate or stale arrivals at a join, which changed nothing.", ["reason"]),
}
_HISTOGRAMS = {
    "wait_seconds": "Time from being queued and due to the start of an attempt.",
    "run_seconds": "Time from the start of an attempt to its end.",
}
Labels = tuple[str, ...]


class Collector(registry.Collector):
    """For `prometheus_client.REGISTRY.register`. It describes the whole store, so one process should export it."""

    def __init__(self, vega: Vega) -> None:
        self._runtime = vega.runtime
        self._lock = threading.Lock()
        self._census: Census | None = None
        self._counted_seq: int | None = None  # the events up to this number are counted
        self._held: dict[str, int] = {}
        self._marks: list[metrics.Mark] = []
        self._counts: dict[str, Counter[Labels]] = {name: Counter() for name in _COUNTERS}
        self._buckets: dict[str, dict[Labels, Counter[int]]] = {name: defaultdict(Counter) for name in _HISTOGRAMS}
        self._sums: dict[tuple[str, Labels], float] = defaultdict(float)

    @property
    def census(self) -> Census:
        self._census = self._census or Census(self._runtime.database)
        return self._census

    def describe(self) -> list[Metric]:
        """Keeps registration from opening a connection."""
        return []

    def collect(self) -> list[Metric]:
        with self._lock:
            behind = self._catch_up(self._runtime.database)
            backlog = GaugeMetricFamily(
                "vega_uncounted_events", "Events that the counters have yet to take in.", behind
            )
            return [*self._gauges(), *self._counters_and_histograms(), backlog]

    def _gauges(self) -> Iterator[Metric]:
        counts = self.census.read()
        now = overview.clock(self._runtime.database)
        served = fleet.served(fleet.workers(self._runtime))
        tasks = GaugeMetricFamily("vega_tasks", "Tasks in the store.", labels=["queue", "state"])
        oldest = GaugeMetricFamily(
            "vega_oldest_waiting_seconds",
            "Time since the oldest waiting task was created, fell due, was woken or was let through.",
            labels=["queue", "state"],
        )
        workers = GaugeMetricFamily("vega_workers", "Live workers that serve the queue.", labels=["queue"])
        queues = {*served, *(queue for queue, _ in counts)}
        for queue in sorted(queues):
            if queue:
                workers.add_metric([queue], served[queue])
            for state in State:
                count = counts.get((queue, state))
                tasks.add_metric([queue, state.value], count.tasks if count else 0)
                if state in WAITING:
                    oldest.add_metric([queue, state.value], max(now - count.oldest, 0) if count else 0)
        held = GaugeMetricFamily("vega_held_workflows", "Workflows, and their tasks, that are held.", labels=["name"])
        # A name stays, at 0, once its runs have been resumed or cancelled.
        self._held = dict.fromkeys(self._held, 0) | self.census.held()
        for name, number in sorted(self._held.items()):
            held.add_metric([name], number)
        yield from (tasks, oldest, workers, held, *self._flow_gauges(queues))

    def _flow_gauges(self, queues: set[str]) -> Iterator[Metric]:
        paused_queues = pauses.since(self._runtime.database)
        totals = flow.totals(self._runtime.database)
        paused = GaugeMetricFamily("vega_paused", "1 if the queue is paused, else 0.", labels=["queue"])
        held_back = GaugeMetricFamily("vega_held_back", "Tasks that flow control holds back.", labels=["queue", "by"])
        for queue in sorted({*queues, *paused_queues}):
            if queue:
                paused.add_metric([queue], int(queue in paused_queues))
            for by in HeldBy:
                held_back.add_metric([queue, by.value], totals[queue, by])
        yield from (paused, held_back)

    def _counters_and_histograms(self) -> Iterator[Metric]:
        for name, (meaning, label_names) in _COUNTERS.items():
            counter = CounterMetricFamily(f"vega_{name}", meaning, labels=label_names)
            for labels, count in self._counts[name].items():
                counter.add_metric(labels, count)
            yield counter
        bounds = [*map(str, metrics.BOUNDS), "+Inf"]
        for name, meaning in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"vega_{name}", meaning, labels=_BY_TASK)
            for labels, buckets in self._buckets[name].items():
                cumulative = accumulate(buckets[index] for index in range(len(bounds)))
                histogram.add_metric(labels, list(zip(bounds, cumulative, strict=True)), self._sums[name, labels])
            yield histogram

    def _catch_up(self, database: Database) -> int:
        """Adds new events to the counters and histograms. Returns about how many are left for the next scrape."""
        newest = metrics.mark(database)
        if self._counted_seq is None:
            self._counted_seq = newest.seq
            self._counts["redundant_signals"].update({(reason,): 0 for reason in ("late", "duplicate", "stale")})
        self._marks.append(newest)
        # Events can commit out of order, so count only up to the newest mark below which none is still to come.
        settled = metrics.settled(database, self._marks)
        until = 0
        if settled:
            del self._marks[: settled - 1]
            until = self._marks[0].seq
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while self._counted_seq < until and time.monotonic() < deadline:
            next_seq = metrics.next_seq(database, self._counted_seq) or until
            high = min(next_seq + _EVENTS_PER_QUERY, until)
            for group in metrics.sums(database, self._counted_seq, high):
                self._add(group)
            self._counted_seq = high
        return max(newest.seq - self._counted_seq, 0)

    def _add(self, group: Found) -> None:
        """Counts one group of alike events, from `metrics.sums`."""
        labels = (group.queue or "", group.name)
        if group.what == JOIN_REDUNDANT:
            self._counts["redundant_signals"][(group.reason or "",)] += group.events
            return
        # Adding 0 creates the counter: Prometheus's `increase()` sees a counter's first rise only if it began at 0.
        for name, reason in (("retries", "retry"), ("recoveries", "recovered")):
            self._counts[name][labels] += group.events if group.reason == reason else 0
        for state in sorted(FINAL):
            self._counts["finished"][(*labels, state.value)] += group.events if group.what == state else 0
        if group.bucket is not None:
            name = "wait_seconds" if group.what == State.RUNNING else "run_seconds"
            self._buckets[name][labels][group.bucket] += group.events
            self._sums[name, labels] += max(group.seconds, 0)
