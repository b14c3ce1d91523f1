"""Work is begun in one release, and finished two renames later. Each deploy kills the worker."""

from collections import Counter

from tests.aliases.faults import shop
from tests.aliases.faults.shop import EVERYTHING, WIDE, deploy, effects
from tests.support import PATIENCE, probe, reaches, until, vega
from tests.support.sites import UNFINISHED

MODULES = ["tests.aliases.faults.shop"]
CONF = {"vega_lease_seconds": 1, "vega_max_recoveries": 9}
OF_A_WORKFLOW = [*EVERYTHING, "step", "inside"]
FAILING = ("resumed", "resumed_workflow", "changed_join", "changed_amount")


def handle(run):
    """The latest run. Each release has an app of its own, and so its own handles."""
    found = vega.handle(run)
    return handle(resumed) if (resumed := found.snapshot().resumed_as) else found


def has_done(run, expected):
    def missing():
        return Counter(expected) - Counter(effects(run))

    until(lambda: not missing(), lambda: f"{missing()} of {run}")


def waits_for_a_promise(run):
    until(lambda: "promise" in str(handle(run).snapshot().waits_for), lambda: handle(run).snapshot())


def comes_to_rest(number):
    """All that the release can do is done."""
    for name in ("ids recovered", "ids inside", "keys pay"):
        probe.noted(name, number)
    for run in ("recovered", "resumed"):
        has_done(run, EVERYTHING + ["again"] * number)
    has_done("replayed", OF_A_WORKFLOW + ["again"] * number)
    for run in ("replayed", "retried_workflow", "rearranged", "undone"):
        waits_for_a_promise(run)
    for run in FAILING:
        reaches(handle(run), "error")
    until(
        lambda: len(vega.find(state="running")) == 3 and all("retries" in it.name for it in vega.find(state="queued"))
    )


def test_work_goes_on_across_two_renames(bare):
    deploy(bare, 1)
    runs = [*FAILING, "recovered", "replayed", "retried_workflow", "rearranged", "undone"]
    for run in (*runs, "retries"):
        getattr(shop, run).apply_async([run], task_id=run)
    for run in ("pay", "inside"):
        shop.cut_short.apply_async([run], task_id=run)
    shop.start_waiting(vega.promise("release 3"))
    comes_to_rest(1)

    deploy(bare, 2)
    vega.promise("release 2").resolve()
    for run in ("resumed", "resumed_workflow"):
        handle(run).resume()
    comes_to_rest(2)

    bare.workers[-1].kill()
    shop.load(1)
    shop.charge.delay("queued", "broker")
    bare.app.send_task("v1.charge_1", ["plain", "broker"], task_id="plain")
    vega.map(shop.charge.s("parcels"), range(WIDE))

    deploy(bare, 3)
    vega.promise("release 3").resolve()
    for run in FAILING:
        handle(run).resume()
    handle("undone").cancel()
    doubt = until(lambda: handle("changed_amount").snapshot().error)
    assert "v3.charge_3 with other arguments" in str(doubt)
    handle("changed_amount").resume(reuse="v3.charge_3")
    for run in (*runs[:-1], "retries", "pay", "inside"):
        handle(run).get(PATIENCE)
    expected = {
        "recovered": [*EVERYTHING, *["again"] * 3],
        "resumed": [*EVERYTHING, *["again"] * 3, "mended"],
        "replayed": [*OF_A_WORKFLOW, *["again"] * 2],
        "resumed_workflow": [*OF_A_WORKFLOW, *["again", "beside"] * 2],
        "retried_workflow": OF_A_WORKFLOW,
        "rearranged": ["kept", "moved", "then", "new"],
        "changed_join": ["beside", "ship"],
        "changed_amount": ["amount 1", "mended"],
        "undone": ["paid", "refund"],
        "retries": ["retried"],
        "inside": ["inside"],
        "broker": ["queued", "plain"],
        "parcels": list(map(str, range(WIDE))),
        "errback": ["errback"],
        "compensation": ["first", "refund"],
        **{run: ["first", "ship"] for run in ("link", "chain", "then")},
    }
    for run, its in expected.items():
        has_done(run, its)
    until(lambda: all(it.is_promise for it in vega.find(state=UNFINISHED)), lambda: vega.find(state=UNFINISHED))
    assert {run: effects(run) for run in expected} == {run: sorted(its) for run, its in expected.items()}

    first, second, third = probe.notes("ids recovered")
    assert (first, second) == (third[:-2], third[:-1])
    assert [vega.handle(it).snapshot().name for it in third[-3:]] == ["v1.charge_1", "v2.charge_2", "v3.charge_3"]
    assert handle("plain").snapshot().name == "v3.charge_3"
    for name in ("ids inside", "keys pay", "keys resumed_workflow 2", "keys resumed_workflow 3"):
        assert len(probe.notes(name)) > 1 and len(set(probe.notes(name))) == 1, name
