import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import text

from tests.cli.test_scale import seed
from tests.support import by_hand, until
from tests.support.stock import echo
from tests.web.conftest import client_of
from vega_celery.settle.attempts import Ending, How
from vega_celery.store.database import Database
from vega_celery.store.reads import census
from vega_celery.web import Collector
from vega_celery.worker import running


def scraper(site):
    """A function that gives the samples, by name and the values of the labels, once the counters have caught up."""
    client = client_of(site)

    def scrape():
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
        samples = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
        return None if samples["vega_uncounted_events",] else samples

    scrape()
    return lambda: until(scrape, patience=100)


def test_metrics_count_each_event_once_and_outlast_pruning(bare):
    by_hand.report_for_duty()
    by_hand.succeed(by_hand.claim(echo.delay()))
    scrape = scraper(bare)
    join = bare.vega.wait_one([echo.s(), echo.s()])
    first, late = (bare.vega.handle(node.snapshot.id) for node in join.tree().children)
    running.commit(bare.vega.runtime, by_hand.claim(first), Ending(How.LOST, by_body=False))
    by_hand.succeed(by_hand.claim(first, epoch=1))
    by_hand.fail(by_hand.claim(late))
    old = echo.apply_async(queue="mail")
    echo.apply_async(queue="later", countdown=3600)
    bare.sql("UPDATE vega_tasks SET created_at = created_at - 900 WHERE id = :id", id=old.id)

    before = scrape()
    assert before["vega_tasks", "celery", "success"] == 2 and before["vega_tasks", "mail", "queued"] == 1
    assert before["vega_tasks", "mail", "running"] == before["vega_workers", "mail"] == 0
    assert before["vega_oldest_waiting_seconds", "mail", "queued"] >= 900
    assert before["vega_oldest_waiting_seconds", "later", "queued"] == 0
    assert [before["vega_finished_total", "stock.echo", "celery", it] for it in ("success", "error")] == [1, 1]
    assert (
        before["vega_recoveries_total", "stock.echo", "celery"] == before["vega_redundant_signals_total", "late"] == 1
    )
    assert [before[f"vega_{it}_seconds_count", "stock.echo", "celery"] for it in ("wait", "run")] == [3, 3]

    assert bare.vega.prune(0) == 4
    after = scrape()
    assert after.get(("vega_tasks", "celery", "success"), 0) == 0
    totals = [key for key in before if key[0].endswith(("_total", "_count", "_sum", "_bucket"))]
    assert [after[key] for key in totals] == [before[key] for key in totals]


def test_a_wait_counts_from_the_due_time_and_a_run_from_its_own_start(bare):
    scrape, handle = scraper(bare), echo.delay()
    by_hand.succeed(by_hand.claim(handle))
    bare.sql("UPDATE vega_events SET at = CASE what WHEN 'running' THEN 1020 WHEN 'success' THEN 1022 ELSE 0 END")
    bare.sql("UPDATE vega_tasks SET due_at = 1000")
    samples = scrape()
    assert [samples[f"vega_{it}_seconds_sum", "stock.echo", "celery"] for it in ("wait", "run")] == [20, 2]
    assert [samples["vega_run_seconds_bucket", le, "stock.echo", "celery"] for le in ("1.0", "2.5", "+Inf")] == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_an_event_that_commits_late_is_counted(bare):
    handle, registry, engine = echo.delay(), CollectorRegistry(), bare.engine()
    registry.register(Collector(bare.vega))

    def late():
        return registry.get_sample_value("vega_redundant_signals_total", {"reason": "late"})

    assert late() == 0
    with engine.begin() as slow:
        columns = "vega_events (task_id, what, reason, attempt, at)"
        slow.execute(text(f"INSERT INTO {columns} VALUES (:id, 'join:redundant', 'late', 0, 0)"), {"id": handle.id})
        handle.cancel()
        assert late() == 0
    engine.dispose()
    assert until(late, patience=100) == 1


def test_counting_again_reads_few_of_the_finished_rows_and_still_finds_every_change(bare, monkeypatch):
    monkeypatch.setattr(census, "BLOCK", 10)
    seed(bare, dict.fromkeys(f"t{it}" for it in range(1000)), lambda it: "queued" if it == "t500" else "success")
    counter, read, real = census.Census(bare.vega.runtime.database), [], Database.by_block

    def spy(database, statement):
        groups = real(database, statement)
        read.append(sum(group[3] for group in groups))
        return groups

    def counts():
        return {state: count.tasks for (_, state), count in counter.read().items()}

    monkeypatch.setattr(Database, "by_block", spy)
    assert counts() == {"success": 999, "queued": 1}
    bare.sql("UPDATE vega_tasks SET state = 'error' WHERE id = 't500'")
    bare.sql("UPDATE vega_tasks SET seq = 5000000000 WHERE id = 't999'")
    assert counts() == {"success": 999, "error": 1}
    bare.sql("DELETE FROM vega_tasks WHERE seq BETWEEN 601 AND 900")
    assert [counts() for _ in range(10)][-1] == {"success": 699, "error": 1}
    assert read[0] == 1000 and max(read[1:]) <= 150
