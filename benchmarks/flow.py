"""Flow control: how well a throttle is kept and used, how fair the turns are, and what a release costs.

Each backlog is written before its workers start. Claims are timed by their events, on the database's clock.
"""

import statistics
import time
from bisect import bisect_right
from collections import Counter
from contextlib import closing, contextmanager
from tempfile import TemporaryDirectory

from benchmarks import copies, statements
from tests.support import by_hand, task, until, vega
from tests.support.sites import Site, served_conf
from vega_celery.store import workers

BACKLOG, THROTTLED, TENANTS, KEYS = 100_000, 10_000, 1000, 10_000
PROCESSES = 4
PATIENCE = 900


@task
def nap(number, seconds=0):
    time.sleep(seconds)


@contextmanager
def _site(bench):
    url = bench.postgres.create()
    with bench.redis.client() as client:
        client.flushall()
    with TemporaryDirectory() as folder, closing(Site(folder, [__name__], served_conf(url, bench.redis.url))) as site:
        site.activate()
        vega.migrate()
        yield site
    bench.postgres.drop(url)


def _start_workers(site, count, processes):
    """The queue is paused meanwhile, so that all begin together."""
    vega.pause("celery")
    for _ in range(count):
        site.start_worker("--loglevel", "WARNING", concurrency=processes, wait=False)
    until(lambda: site.sql("SELECT count(*) FROM vega_workers")[0][0] == count, "the workers")
    until(lambda: len(site.app.control.ping(timeout=0.5)) == count, "their pools")
    vega.unpause("celery")


def _claims(site):
    """The time and the fair key of each claim, in order."""
    claims = "vega_events e JOIN vega_tasks t ON t.id = e.task_id WHERE what = 'running'"
    return site.sql(f"SELECT e.at, t.fair_key FROM {claims} ORDER BY e.at")


def _wait_for_claims(site, count):
    while site.sql("SELECT count(*) FROM vega_events WHERE what = 'running'")[0][0] < count:
        time.sleep(1)


def _rate(times):
    return (len(times) - 1) / (times[-1] - times[0])


def _throttle(bench, rate, size, tenants=0):
    name = f"{rate}/s" + (f", shared by {tenants:,} tenants" if tenants else "")
    with _site(bench) as site:
        calls = (nap.s(number).set(fair_key=number % tenants if tenants else None) for number in range(size))
        backlog = vega.wait_all(calls, throttle=f"{rate}/s", merge="none")
        _start_workers(site, 3, 2)
        backlog.get(PATIENCE)
        times = [at for at, _ in _claims(site)]
        most = max(bisect_right(times, at + 1) - index for index, at in enumerate(times))
        bench.add(f"most claims in a second at {name}", most)
        # From the first claim of the first second to that of the last, so that no period is counted short.
        bench.add(f"% used of {name}", 100 * _rate(times[: size - rate + 1]) / rate)


def _singles(site, size):
    """A hundred calls, and copies of their rows."""
    ids = [nap.apply_async([number, 0.01], fair_key="large").id for number in range(101)][1:]
    copies.add(site.url, ids, size // len(ids) - 1)
    unlisted = "id NOT IN (SELECT task_id FROM vega_waiters) AND state = 'parked:coordinator'"
    copied = [task_id for (task_id,) in site.sql(f"SELECT id FROM vega_tasks WHERE {unlisted}")]
    vega.runtime.apply(lambda work: work.held_back.extend(copied))


def _map(site, size):
    vega.map(nap.s(0.01), range(size), fair_key="large", merge="none")


def _newcomer(bench, name, write_backlog):
    with _site(bench) as site:
        write_backlog(site, BACKLOG)
        _start_workers(site, 1, PROCESSES)
        _wait_for_claims(site, 200)
        spans = []
        for _ in range(50):
            handle = nap.apply_async([0, 0.01], fair_key="small")
            handle.get(PATIENCE)
            snapshot = handle.snapshot()
            spans.append((snapshot.created_at.timestamp(), snapshot.started_at.timestamp()))
        times = [at for at, fair_key in _claims(site) if fair_key == "large"]
        overtaken = max(bisect_right(times, began) - bisect_right(times, called) for called, began in spans)
        bench.add(f"begun for each process before a newcomer, {name}", overtaken / PROCESSES)


def _shares(bench):
    with _site(bench) as site:
        for tenant in range(TENANTS):
            vega.map(nap, range(64), fair_key=tenant, merge="none")
        _start_workers(site, 2, 2)
        counted = 20 * TENANTS + TENANTS // 2  # it ends in the middle of a round
        _wait_for_claims(site, counted)
        begun = Counter(fair_key for _, fair_key in _claims(site)[:counted])
        share = counted / TENANTS
        worst = max(abs(begun[str(tenant)] - share) for tenant in range(TENANTS))
        bench.add("% by which a tenant of 1,000 is off its share, at worst", 100 * worst / share)


def _alone(bench, seconds, size, name):
    for fair_key in ("alone", None):
        with _site(bench) as site:
            which = "a fair key" if fair_key else "no fair key"
            began = time.perf_counter()
            handles = [nap.apply_async([number, seconds], fair_key=fair_key) for number in range(size)]
            bench.add(f"calls a second, {which}", size / (time.perf_counter() - began))
            for _ in range(2):
                site.start_worker("--loglevel", "WARNING", concurrency=PROCESSES, wait=False)
            handles[-1].get(PATIENCE)
            warm = [at for at, _ in _claims(site)][size // 5 :]
            bench.add(f"{name}, {which}", _rate(warm))


def _release(bench, site):
    """The statements and the milliseconds of a release that fills six places. This process is the only worker."""
    database = vega.runtime.database
    vega.runtime.has_broker = False
    by_hand.report_for_duty()
    workers.beat(database, "absent", "absent", ["celery"], size=2)
    site.sql("UPDATE vega_workers SET expires_at = expires_at + 3600")
    site.sql("ANALYZE")

    def make_room():
        for (task_id,) in site.sql("SELECT id FROM vega_tasks WHERE sent_at IS NOT NULL"):
            by_hand.claim(vega.handle(task_id))

    seconds, counts = [], []
    for _ in range(10):
        make_room()
        began = time.perf_counter()
        vega.runtime.release("celery")
        seconds.append(time.perf_counter() - began)
    with statements.logged(site.url, bench.postgres.folder / "log") as log:
        for _ in range(3):
            make_room()
            log.take()
            vega.runtime.release("celery")
            counts.append(log.take()[0])
    assert len(site.sql("SELECT id FROM vega_tasks WHERE sent_at IS NOT NULL")) == 6
    return max(counts), 1000 * statistics.median(seconds)


def _costs(bench):
    def of_keys(keys, each, throttle="1000/s", prefix=""):
        names = (f"{prefix}{number}" for number in range(keys) for _ in range(each))
        vega.wait_all((nap.s(0).set(fair_key=it, throttle_key=it) for it in names), throttle=throttle, merge="none")

    def beside_throttled(keys):
        """The keys have used up their throttles, and each has a task waiting."""
        used = "SELECT 'used-' || n, 1, :at, :at + 86400 FROM generate_series(0, :keys - 1) n"
        site.sql(f"INSERT INTO vega_claim_log {used}", at=time.time(), keys=keys)
        of_keys(keys, 1, "1/d", prefix="used-")
        vega.runtime.release_all("celery", PATIENCE)
        of_keys(10, 10)

    cases = {
        "100 waiters": lambda: vega.map(nap, range(100), fair_key="one", throttle="1000/s"),
        "100,000 waiters": lambda: vega.map(nap, range(BACKLOG), fair_key="one", throttle="1000/s"),
        "10 keys": lambda: of_keys(10, 10),
        "10,000 keys": lambda: of_keys(KEYS, 2),
        "10 keys beside 10,000 throttled": lambda: beside_throttled(KEYS),
    }
    for name, write_backlog in cases.items():
        with _site(bench) as site:
            write_backlog()
            count, milliseconds = _release(bench, site)
            bench.add(f"statements of a release, {name}", count)
            bench.add(f"ms of a release, {name}", milliseconds)


def _idle_keys(bench):
    with _site(bench) as site:
        calls = (nap.s(n).set(fair_key=n, throttle_key=n, throttle="1/s") for n in range(KEYS))
        backlog = vega.wait_all(calls, merge="none")
        _start_workers(site, 1, PROCESSES)
        backlog.get(PATIENCE)

        def left(*tables):
            return sum(site.sql(f"SELECT count(*) FROM vega_{table}")[0][0] for table in tables)

        bench.add("rows that a release could read, 10,000 idle keys", left("waiters", "lines", "turns", "throttles"))
        time.sleep(1)  # the throttles' period
        vega.prune(0)
        bench.add("rows left of them after pruning", left("passes", "claim_log", "last_claims"))


def flow(bench):
    _throttle(bench, 100, THROTTLED)
    _throttle(bench, 100, 3 * TENANTS, TENANTS)
    _throttle(bench, 300, 6000)
    _newcomer(bench, "singles", _singles)
    _newcomer(bench, "a map", _map)
    _shares(bench)
    for _ in range(bench.rounds):
        _alone(bench, 0.05, 1500, "tasks of 50 ms")
    _alone(bench, 0, 3000, "empty tasks")
    _costs(bench)
    _idle_keys(bench)
