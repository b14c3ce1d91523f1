"""A workflow and its promise in Chromium. It is too slow for `make test`."""

from playwright.sync_api import expect

from tests.cli import flows
from tests.support import PATIENCE

MODULES = flows.MODULES


def test_an_operator_goes_from_a_waiting_workflow_to_its_promise_and_resolves_it(address, tab):
    handle = flows.ordered("paid")
    tab.goto(f"{address}/tasks/{handle.id}")
    expect(tab.locator("#chart tbody tr", has_text="early paid")).to_contain_text("timed out")
    tab.locator("#why").get_by_role("link").click()
    tab.get_by_role("link", name="Resolve…").click()
    expect(tab.get_by_role("textbox", name="Its value")).to_be_focused()
    tab.keyboard.type('{"jk/":\n5}')  # three of these keys are shortcuts elsewhere
    tab.get_by_role("button", name="Resolve").click()
    expect(tab.locator("#state")).to_contain_text("success")
    assert handle.get(PATIENCE) == {"jk/": 5}
