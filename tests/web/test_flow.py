"""What the dashboard and the metrics show of tasks that are held back. The test itself plays the worker."""

import pytest

from tests.support import by_hand, vega
from tests.support.stock import echo
from tests.web.conftest import Page, client_of, form_of
from tests.web.test_metrics import scraper
from vega_celery.lifecycle.drafts import Draft
from vega_celery.settle.attempts import Ending, How

HOURLY = {"throttle": "1/h", "throttle_key": "crm"}
ODD = '../a/b?c#d&"><blink onclick=x>{{7*7}}\u202e'
on_sqlite = pytest.mark.parametrize("bare", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def _worker(bare):
    by_hand.report_for_duty()
    bare.sql("""UPDATE vega_workers SET queues = '["celery"]'""")


def test_the_pages_show_what_is_held_back(bare):
    client = client_of(bare)
    assert not any(words in Page(client.get("/")).text for words in ("was paused", "Throttles", "Fair keys"))
    by_hand.claim(echo.apply_async(throttle="1/h", throttle_key=ODD))
    throttled = echo.apply_async(throttle="1/h", throttle_key=ODD, fair_key="acme")
    for number in range(10):
        echo.apply_async(fair_key=f"tenant-{number}")
    vega.pause("mail")
    echo.apply_async(queue="mail")

    runs, task = Page(client.get("/")), Page(client.get(f"/tasks/{throttled.id}"))
    shown = ODD.replace("\u202e", r"\u202e")
    assert "The queue mail was paused" in runs.text and "holds 1 task back" in runs.text
    assert f"Throttles 1 waiting{shown} 1 waiting 1/h, has room in".replace(" ", "") in runs.text.replace(" ", "")
    assert "Fair keys 8 waiting" in runs.text and "and 2 more keys, with 2 waiting" in runs.text
    assert "waits for the turn of tenant-9" in runs.text and "waits for key" not in runs.text + task.text
    assert f"Throttle 1/h Throttle key {shown} Fair key acme" in task.text
    assert not {"blink", "onclick"} & (runs.tags | task.tags)


def test_a_queue_of_any_name_is_paused_and_unpaused_by_its_buttons(bare):
    client = client_of(bare)
    echo.apply_async(queue=ODD, countdown=3600)

    def button(action):
        (link,) = {it for it in Page(client.get("/")).links if it.startswith(f"/{action}?") and "celery" not in it}
        assert not {"blink", "onclick"} & Page(client.get(link)).tags
        return link

    pause = button("pause")
    form = form_of(client, pause)
    assert client.post(pause).status_code == 403 and vega.paused() == []
    assert "You have paused" in Page(client.post(pause, data=form)).text and vega.paused() == [ODD]
    assert "Pause the queue</button>" not in client.get(pause).text

    unpause = button("unpause")
    assert client.post(unpause, data=form, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert "You have unpaused" in Page(client.post(unpause, data=form)).text and vega.paused() == []
    assert "was not paused. Nothing has changed" in Page(client.post(unpause, data=form)).text
    assert [client.post(it, data=form).status_code for it in ("/pause", "/pause?queue=%00")] == [400, 400]


def test_the_gauges_count_by_queue_and_cause(bare):
    by_hand.claim(echo.apply_async(**HOURLY))
    echo.apply_async(**HOURLY)
    for _ in range(5):
        echo.apply_async(fair_key="acme")
    for queue in ("mail", "empty"):
        vega.pause(queue)
    vega.map(echo.s().set(queue="mail"), range(70))
    assert bare.sql("SELECT id FROM vega_parcels")
    echo.apply_async(queue="mail", **HOURLY)
    samples = scraper(bare)()
    held_back = {key[1:]: count for key, count in samples.items() if key[0] == "vega_held_back" and count}
    assert held_back == {("throttle", "celery"): 1, ("turn", "celery"): 2, ("pause", "mail"): 71}
    assert [samples["vega_paused", queue] for queue in ("celery", "mail", "empty")] == [0, 1, 1]
    assert samples["vega_held_back", "pause", "celery"] == 0


def test_a_retry_that_is_held_back_counts_once_and_waits_for_a_worker_only_from_its_release(bare):
    scrape, handle = scraper(bare), echo.apply_async(fair_key="acme")
    claim = by_hand.claim(handle)
    vega.pause("celery")
    by_hand.end(claim, Ending(How.RETRIES, retry=Draft(echo.name, queue="celery")))
    assert (handle.snapshot().state, handle.state) == ("parked:coordinator", "RETRY")
    bare.sql("UPDATE vega_events SET at = at - 9000")
    bare.sql("UPDATE vega_tasks SET created_at = created_at - 9000, due_at = due_at - 9000")
    assert scrape()["vega_oldest_waiting_seconds", "celery", "parked:coordinator"] >= 9000
    vega.unpause("celery")
    assert scrape()["vega_oldest_waiting_seconds", "celery", "queued"] < 9000
    by_hand.succeed(by_hand.claim_again(handle))

    path = "running queued parked:coordinator queued running success"
    assert [event.state for event in handle.events()][2:] == path.split()
    samples = scrape()
    assert samples["vega_retries_total", "stock.echo", "celery"] == 1
    for name in ("wait", "run"):
        assert samples[f"vega_{name}_seconds_count", "stock.echo", "celery"] == 2
        assert samples[f"vega_{name}_seconds_sum", "stock.echo", "celery"] < 9000
