"""Runs every script of the walk-throughs, and reads what it printed. The slow ones are in faults/."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.docs.faults import test_walkthroughs as slow
from tests.support.commands import PIPE, child
from tests.support.workers import processes

ROOT = Path(__file__).parents[2]


def _run(script, output):
    for name in PIPE:
        os.environ.pop(name, None)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT), 1)
    sys.stdout.reconfigure(encoding="utf-8")
    runpy.run_path(script, run_name="__main__")


@pytest.fixture
def printed(request, tmp_path):
    """The output of the script that the test is named after. The fork server spares each its imports."""
    script = request.node.name.removeprefix("test_").replace("_", "/", 1) + ".py"
    process = processes.Process(target=_run, args=(str(ROOT / script), tmp_path / "output"))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    output = (tmp_path / "output").read_text(encoding="utf-8")
    assert process.exitcode == 0, output
    return output


def drawn(output):
    """Each task in the trees, as its title and state, and its reason if it was cancelled."""
    found = re.findall(r"[✓✗⊘] (.+?)  +(success|error|cancelled) .*?[0-9a-f-]{36} *(.*)", output)
    return [f"{title}: {detail.split(',')[0] if state == 'cancelled' else state}" for title, state, detail in found]


def test_each_script_has_a_test():
    folders = ("signals", "joins", "workflows", "flow")
    scripts = {f"test_{it}_{path.stem}" for it in folders for path in (ROOT / it).glob("*.py")}
    prefixes = tuple(f"test_{it}_" for it in folders)
    assert scripts == {name for name in [*globals(), *vars(slow)] if name.startswith(prefixes)}


def test_signals_lifecycle(printed):
    assert dict(re.findall(r"(.+?): +idle > (.+)", printed)) == {
        "returns": "queued > running > success",
        "raises": "queued > running > error",
        "cancelled while running": "queued > running > cancelling > cancelled (abort)",
        "its key is held": "parked:coordinator > queued > running > success",
        "after= succeeds": "parked:deps > queued > running > success",
        "after= is cancelled": "parked:deps > cancelled (dep-failure)",
        "cancelled before it starts": "queued > cancelled (abort)",
        "retries": "queued > running > queued > running > success",
        "returns a handle": "queued > running > parked:deps > success",
        "its process is killed": "queued > running > queued > running > success",
    }


def test_signals_checking_loop(printed):
    assert printed.count(": requested") == 2
    assert drawn(printed) == ["press.checks: abort", "press.never_checks: success"]


def test_signals_tree(printed):
    assert [[it.removeprefix("tree.node ") for it in drawn(story)] for story in printed.split("\n\n")] == [
        ["P: abort", "A: parent", "A1: parent", "A2: parent", "B: parent"],
        ["P: success", "A: abort", "A1: parent", "A2: parent", "B: success"],
        ["P: error", "A: parent", "A1: parent", "A2: parent", "B: parent"],
    ]


def test_signals_scope(printed):
    assert [[it.rpartition(" ")[2] for it in drawn(story)] for story in printed.split("\n\n")] == [
        ["abort", "success", "parent", "parent"],
        ["abort", "parent"],
        ["success", "success"],
    ]


def test_signals_keys(printed):
    assert [re.split("  +", line) for line in printed.splitlines()[1:]] == [
        ["queue", "success", "success", "success"],
        ["drop", "success", "cancelled (dedupe)", "cancelled (dedupe)"],
        ["replace", "cancelled (dedupe)", "cancelled (dedupe)", "success"],
        ["latest", "success", "cancelled (orphaned-intent)", "success"],
        ["share", "success", "the holder's handle", "the holder's handle"],
        ["raise", "success", "raised KeyHeld", "raised KeyHeld"],
    ]


def test_joins_order():
    """Run as the docs say, where the others are forked."""
    with child(sys.executable, "joins/order.py", cwd=ROOT) as script:
        printed = script.ends()
    assert printed.startswith("Invoice, from a worker with one process: 12 items, $63.50\n")
    assert [it.rpartition(" ")[2] for it in drawn(printed)] == ["success"] * 5


def test_joins_fastest(printed):
    assert printed.startswith("First answer: 18 C and dry, says open-meteo\n")
    assert [it.rpartition(" ")[2] for it in drawn(printed)] == ["success", "parent", "success", "parent"]


def test_joins_failed_branch(printed):
    assert "Branch 1: ValueError('b.txt is not an image')" in printed
    assert "published: ['small-a.jpg', 'small-c.jpg']" in printed
    assert drawn(printed)[::4] == ["gallery.publish: error", "gallery.publish: success"]


def test_joins_stray_signal(printed):
    assert printed.splitlines()[:4] == [
        "Result: sold to the early bidder",
        "join:redundant: late, from the late bidder",
        "join:redundant: duplicate, from the early bidder",
        "Runs of announce: 1",
    ]


def test_joins_deadline(printed):
    # On a busy machine more than the silent three may miss it.
    answers, missed = re.match(r"(\d+) answers, best price \w+\. Missed the deadline: \[(.*)\]", printed).groups()
    missed = set(map(int, missed.split(", ")))
    assert missed >= {7, 23, 41} and int(answers) + len(missed) == 50
    assert drawn(printed)[0] == "buyer.choose: success"


def test_joins_straggler(printed):
    assert printed.startswith(f"Sum of 1,000 squares: {sum(number**2 for number in range(1000)):,}\n")
    assert "task:running > task:backup > task:success" in printed
    assert printed.endswith("… 997 more: 997 success\n")


def test_joins_compensation(printed):
    assert [it.rpartition(" ")[2] for it in drawn(printed)] == ["error", "success", "error", "success"]
    assert printed.endswith("Compensation: refunded pay-42\n")


def test_joins_skipped_branch(printed):
    gift, local = printed.split("\n\n")
    assert gift.startswith("A gift for abroad: a box, a form for Norway, a ribbon\n") and len(drawn(gift)) == 6
    assert local.startswith("A plain order at home: a box\n") and len(drawn(local)) == 4


def test_joins_resume(printed):
    assert drawn(printed)[::4] == ["shop.fulfil: error", "shop.fulfil: success"]
    assert "Resumed: pay-42, parcel-42\n" in printed
    assert printed.endswith("Times the card was charged: 1\n")


def test_workflows_order(printed):
    late, doomed = (re.findall("^- (.+)", story, re.MULTILINE) for story in printed.split("\n\n"))
    assert late == ["reserved", "reminded", "charged", "shipped"]
    assert doomed == ["reserved", "charged", "refunded payment by Amex", "released shelf-43"]
    assert [it for it in drawn(printed) if "shop.order" in it] == ["shop.order: success", "shop.order: error"]


def test_workflows_approval(printed):
    assert printed.splitlines()[:6] == [
        "Waiting, on no worker: train, yacht",
        "Ada's approval decides: True",
        "Bob's, after hers, decides: False",
        "train: paid $80, as Ada approved",
        "yacht: refused: over the budget",
        "lunch: lapsed, since nobody answered",
    ]


def test_flow_crm_import(printed):
    paused, order, most = (line.rpartition(" ")[2] for line in printed.splitlines())
    assert paused == "parked:coordinator"
    assert sorted(order) == [*"a" * 20, *"bbbccc"] and set(order[20:]) == {"a"}
    assert int(most) <= 10
