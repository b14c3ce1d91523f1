"""The alerts in docs/operations.md, run by promtool on what `/metrics` gives."""

import json
import re
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import require
from tests.support import by_hand, servers, vega
from tests.support.current import workflow
from tests.support.stock import echo
from tests.web.conftest import Page, client_of
from vega_celery.lifecycle import values
from vega_celery.settle.attempts import Ending, How

PAGE = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
(RULES,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@workflow(queue="healthy")
def flow():
    pass


def test_each_documented_alert_fires_for_its_fault_and_for_nothing_else(bare, tmp_path):
    require("promtool")
    by_hand.report_for_duty()
    bare.sql("""UPDATE vega_workers SET queues = '["healthy", "slow", "keyed"]'""")
    client = client_of(bare)

    def scrape():
        samples = (
            it for family in text_string_to_metric_families(client.get("/metrics").text) for it in family.samples
        )
        labelled = ((it, ",".join(f"{name}={json.dumps(text)}" for name, text in it.labels.items())) for it in samples)
        return {f"{it.name}{{{labels}}}": it.value for it, labels in labelled if not it.name.endswith("_bucket")}

    scrape()
    lost = by_hand.claim(echo.apply_async(queue="healthy"))
    by_hand.succeed(by_hand.claim(echo.apply_async(queue="idle")))
    by_hand.claim(echo.apply_async(queue="died"))
    for queue in ("unserved", "slow", "paused"):
        echo.apply_async(queue=queue)
    vega.pause("paused")
    by_hand.claim(echo.apply_async(queue="keyed", key="k"))
    echo.apply_async(queue="keyed", key="k")
    by_hand.end(by_hand.claim(flow.delay()), Ending(How.HOLDS, values.stored_error(ValueError, "it differs")))
    bare.sql("UPDATE vega_tasks SET created_at = created_at - 7200 WHERE queue IN ('slow', 'paused', 'keyed')")
    before = scrape()
    by_hand.end(lost, Ending(How.LOST, by_body=False))
    after = scrape()

    firing = {
        "VegaQueueHasNoWorker": [{"queue": "died"}, {"queue": "unserved"}],
        "VegaTaskWaitsForAWorker": [{"queue": "slow", "state": "queued"}],
        "VegaQueueIsStillPaused": [{"queue": "paused"}],
        "VegaTaskIsHeldBack": [{"queue": "keyed", "state": "parked:coordinator"}],
        "VegaWorkflowIsHeld": [{"name": flow.name}],
        "VegaWorkersAreBeingLost": [{"queue": "healthy", "name": echo.name}],
    }
    assert re.findall(r"alert: (\w+)", RULES) == list(firing)
    series = [{"series": name, "values": f"{before.get(name, 0)}x65 {value}x5"} for name, value in after.items()]
    checks = [
        {"eval_time": "70m", "alertname": name, "exp_alerts": [{"exp_labels": it} for it in labels]}
        for name, labels in firing.items()
    ]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": checks}]
    (tmp_path / "rules.yml").write_text(RULES)
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    command = [servers.program("promtool"), "test", "rules", "test.yml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"The queue (\w+) has no live worker", Page(client.get("/")).text) == ["died", "unserved"]
