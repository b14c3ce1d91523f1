"""The dashboard in Chromium after a bad deploy: on small screens, through its lists, and while nothing answers."""

import threading

import pytest
from playwright.sync_api import expect
from sqlalchemy.exc import OperationalError

from tests.support import PATIENCE, by_hand, vega
from tests.support.stock import echo
from tests.web import morning
from tests.web.conftest import new_tab, serving
from vega_celery.web import server
from vega_celery.web.pages import bulk

MODULES = ["tests.web.morning"]
TOKEN = "0123456789abcdef"
pytestmark = pytest.mark.parametrize("bare", ["sqlite"], indirect=True)

# The elements that stick out of the screen, or out of a box that hides or scrolls what does not fit.
CUT_OFF = """() => [...document.querySelectorAll("main :is(a, b, .error, .bar, .tag, td, h1, li, dd, button)")]
  .filter((it) => it.checkVisibility() && !it.closest(".brief, .log")).filter((it) => {
    const box = it.getBoundingClientRect();
    for (let outer = it.parentElement; outer; outer = outer.parentElement) {
      const edge = outer.getBoundingClientRect();
      const clips = outer === document.documentElement || getComputedStyle(outer).overflowX !== "visible";
      if (clips && (box.right > edge.right + 1 || box.bottom > edge.bottom + 1)) return true;
    }
  }).map((it) => it.outerHTML.slice(0, 200))"""
OVERFLOWING = """() => [...document.querySelectorAll("td, td > .error, .told")]
  .filter((it) => it.scrollHeight > it.clientHeight + 2).map((it) => it.outerHTML.slice(0, 200))"""


@pytest.fixture
def address(bare):
    with serving(server.standalone(bare.vega)) as address:
        yield address


def test_nothing_is_cut_off_on_a_phone_or_a_laptop(bare, browser, address):
    failed = morning.fill()
    pages = ["/", "/?state=error&all=1", "/errors", "/keys", "/resume-all?state=error", f"/pause?queue={morning.QUEUE}"]
    pages += [f"/tasks/{failed.order.id}", f"/tasks/{failed.payment.id}", f"/resume/{failed.order.id}"]
    for width in (390, 1280):
        with new_tab(browser, width) as tab:
            for page in (*pages, f"/cancel/{failed.running.id}"):
                tab.goto(address + page)
                assert tab.evaluate(CUT_OFF) == [], (width, page)
                assert width > 390 or tab.evaluate(OVERFLOWING) == [], page
            tab.goto(address)
            expect(tab.locator(".unserved", has_text=morning.QUEUE)).to_be_in_viewport(ratio=1)
            tab.goto(f"{address}/tasks/{failed.payment.id}")
            expect(tab.locator("#events")).to_contain_text(morning.ERROR)
            tab.locator("#chart").scroll_into_view_if_needed()
            expect(tab.locator("#chart tbody .bar.running").last).to_be_in_viewport()


def test_filters_outlast_a_search_a_tile_and_back_and_the_keys_go_on(bare, tab, address):
    failed = morning.fill()
    tab.goto(address)
    tab.get_by_label("Within").select_option("1h")
    tab.get_by_role("button", name="Filter").click()
    tab.get_by_role("searchbox").fill("MULLER")
    tab.get_by_role("searchbox").press("Enter")
    expect(tab.locator("#total")).to_have_text("2")
    tab.locator(".tile", has_text="error").click()
    expect(tab.locator("#total")).to_have_text("1")
    expect(tab.locator(f"tr[data-key='{failed.order.id}']")).to_be_visible()

    def boxes_say(state):
        expect(tab.locator("select[name=state]")).to_have_value(state)
        expect(tab.get_by_role("searchbox")).to_have_value("MULLER")
        expect(tab.get_by_label("Within")).to_have_value("1h")

    boxes_say("error")
    tab.locator("select[name=state]").select_option("running")
    tab.get_by_role("searchbox").fill("something else")
    tab.get_by_role("button", name="Filter").click()
    tab.wait_for_url("**state=running**")
    boxes_say("running")
    tab.go_back()
    boxes_say("error")

    tab.get_by_role("link", name="all 55").click()
    tab.get_by_role("link", name="Next").click()
    expect(tab.locator("#keys .entry")).to_have_count(5)


def test_the_printed_link_leads_to_a_group_that_is_resumed_whole_and_a_double_click_cancels(bare, browser, monkeypatch):
    monkeypatch.setattr(bulk, "_ACTING_SECONDS", 0)
    monkeypatch.setattr(bulk.bulk, "FEW", 3)
    by_hand.report_for_duty()
    orders = [morning.failed_order(f"order {number}").order for number in range(3)]
    with serving(server.standalone(bare.vega, TOKEN, is_local=True)) as address, new_tab(browser) as tab:
        tab.goto(f"{address}/?token={TOKEN}")
        tab.get_by_role("link", name="Errors").click()
        expect(tab.locator(".group")).to_contain_text("6 joins and parents failed with them")
        tab.get_by_role("link", name="Resume…").click()
        tab.get_by_role("button", name="Resume 3 runs").click()
        expect(tab.get_by_role("heading", name="Resumed 3 runs")).to_be_visible()
        tab.get_by_role("link", name="Go back").click()
        expect(tab.locator("#errors")).to_contain_text("No failure matches")
        assert vega.count(state="queued") == 3

        tab.goto(f"{address}/cancel/{orders[0].resume().id}")
        tab.get_by_role("button", name="Cancel 1 task").dblclick()
        expect(tab.locator(".notice")).to_contain_text("Cancelled")


def test_a_page_says_when_it_is_out_of_date_and_an_outage_page_recovers(bare, browser, address, monkeypatch):
    echo.apply_async(label="the order")
    database, answering, is_down = vega.runtime.database, threading.Event(), False
    read = database.all

    def unsteady(*arguments, **parameters):
        assert answering.wait(PATIENCE)
        if is_down:
            raise OperationalError("", None, OSError("connection refused"))
        return read(*arguments, **parameters)

    monkeypatch.setattr(database, "all", unsteady)
    answering.set()
    with new_tab(browser, may_fail_to_load=True) as tab:
        tab.clock.install()
        tab.goto(address)
        status = tab.locator("#status")
        expect(status).to_have_text("Live")
        answering.clear()
        with tab.expect_request(address + "/"):
            tab.clock.run_for(1000)
        tab.clock.run_for(9000)
        expect(status).to_contain_text("Out of date (no answer)")
        answering.set()
        expect(status).to_have_text("Live")

        is_down = True
        expect(status).to_contain_text("Out of date (no database)")
        tab.reload()
        expect(tab.get_by_role("heading", name="No database")).to_be_visible()
        is_down = False
        expect(tab.get_by_text("the order")).to_be_visible()
        expect(status).to_have_text("Live")
