"""The servers of one run, and trials on them."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager

from sqlalchemy import make_url

from tests.support.servers import Databases


class Bench:
    def __init__(self, postgres, redis, rounds, parked, park_seconds):
        self.postgres, self.redis, self.rounds = postgres, redis, rounds
        self.parked, self.park_seconds = parked, park_seconds
        self.samples = defaultdict(list)

    @contextmanager
    def trial(self, system, database=None, proxy=None, processes=2, redis_proxy=None, django=False):
        """Gives `run(workload, size)`. The database is a new one unless it is given."""
        url = database or self.postgres.create()
        through = url if proxy is None else f"{make_url(url).set(port=proxy.port)}?sslmode=disable"
        with self.redis.client() as client:
            client.flushall()
        self.postgres.execute("CHECKPOINT")
        env = {"BENCH_DATABASE": through, "BENCH_REDIS": self.redis.url, "BENCH_PROCESSES": str(processes)}
        env["BENCH_POSTGRES_LOG"] = str(self.postgres.folder / "log")
        if redis_proxy is not None:
            env["BENCH_REDIS"] = f"redis://127.0.0.1:{redis_proxy.port}/0"
        if django:
            env["DJANGO_SETTINGS_MODULE"] = "benchmarks.django_settings"
        log_path = self.redis.folder / "trial.log"
        with open(log_path, "w") as log:
            trial = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.trial", system],
                env={**os.environ, **env, "C_FORCE_ROOT": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

        def answer():
            line = trial.stdout.readline()
            assert line, f"{system} failed:\n{log_path.read_text()[-4000:]}"
            return json.loads(line)

        def run(workload, size):
            print(json.dumps([workload, size]), file=trial.stdin, flush=True)
            return answer()

        try:
            answer()
            yield run
        finally:
            trial.stdin.close()
            trial.wait()
            if database is None:
                self.postgres.drop(url)

    def add(self, name, value):
        self.samples[name].append(value)
        print(f"  {name}: {value:,.2f}", file=sys.stderr, flush=True)

    def commits(self):
        """Counts transactions that wrote: each takes an id."""
        return self.postgres.execute("SELECT txid_current()")[0][0]

    def vacuum(self, database):
        Databases(database).execute("VACUUM ANALYZE")

    def median(self, name):
        return statistics.median(self.samples[name])

    def spread(self, name):
        def number(value):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

        samples = self.samples[name]
        between = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
        return number(self.median(name)) + between
