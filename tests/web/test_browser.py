"""The dashboard in Chromium, on a run that a real worker carries out."""

from playwright.sync_api import expect

from tests.support import PATIENCE, probe, task, vega
from tests.support.stock import echo, gated
from vega_celery import current_context


@task
def stock():
    for done in (1, 2):
        current_context().progress(done, 3, "shelves")
        probe.hold(f"shelf {done}")
    return "in stock"


@task
def fulfil():
    return vega.wait_all({"charge": gated.s("charge"), "stock": stock.s()}, then=echo.s())


def test_an_operator_finds_a_live_run_watches_it_cancels_it_and_resumes_it(site, address, tab):
    def row(words):
        return tab.locator("#chart tbody tr", has_text=words)

    tab.goto(address)
    order = fulfil.apply_async(label="order 42")
    expect(tab.locator(f"tr[data-key='{order.id}']")).to_contain_text("parked:deps")
    tab.keyboard.press("/")
    tab.keyboard.type("Order 42\n")
    expect(tab.get_by_text("Matching")).to_be_visible()
    expect(tab.locator("#status")).to_have_text("Live")
    tab.keyboard.press("j")
    tab.keyboard.press("Enter")

    expect(row("[stock]")).to_contain_text("1/3 shelves")
    expect(row("[charge]").locator(".state")).to_contain_text("running")
    link = row("[stock]").get_by_role("link")
    link.focus()
    probe.release("charge", "shelf 1")
    expect(row("[stock]")).to_contain_text("2/3 shelves")
    expect(row("[charge]").locator(".state")).to_contain_text("success")
    expect(row("[stock]")).to_contain_text("holds up the join")
    expect(tab.locator("#why")).to_contain_text("waits for 1 of 2 branches: [stock] test_browser.stock")
    expect(link).to_be_focused()
    charge, stocking = (row(it).locator(".bar.running").bounding_box() for it in ("[charge]", "[stock]"))
    assert 0 < charge["x"] + charge["width"] <= stocking["x"] + stocking["width"] + 5

    tab.get_by_role("link", name="Cancel…").press("Enter")
    expect(tab.get_by_role("link", name="Go back")).to_be_focused()
    assert order.snapshot().state == "parked:deps"
    tab.get_by_role("button", name="Cancel 3 tasks").press("Enter")
    expect(row("[stock]").locator(".state")).to_contain_text("cancelled")
    expect(row("order 42")).to_contain_text("abort")
    expect(row("[stock]")).to_contain_text("parent, at 2/3 shelves")
    row("[stock]").get_by_role("link").click()
    expect(tab.locator("#why")).to_contain_text("(parent) because of its ancestor test_browser.fulfil")

    tab.locator("#why").get_by_role("link").click()
    tab.get_by_role("link", name="Resume…").click()
    tab.get_by_role("button", name="Resume 3 tasks").click()
    expect(tab.locator("#status")).to_have_text("Live")
    probe.release("shelf 2")
    expect(tab.locator("#status")).to_have_text("Ended")
    expect(tab.locator("#state")).to_contain_text("success")
    assert order.resume().get(PATIENCE) == {"charge": "charge", "stock": "in stock"}
    assert probe.notes("charge") == [1]

    def background():
        return tab.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    tab.emulate_media(color_scheme="dark")
    dark = background()
    tab.reload()
    tab.get_by_role("button", name="Light").click()
    tab.reload()
    assert background() == light != dark
