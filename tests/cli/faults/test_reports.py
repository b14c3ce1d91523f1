"""`tree`, `ls`, `show` and `events`, on what a real worker did."""

import json
import re
import signal
import uuid
from dataclasses import fields

import pytest
from rich.cells import cell_len

from tests.support import PATIENCE, probe, reaches, task, until, vega
from tests.support.commands import TERMINAL, VEGA, child, invoke, refusal, report, run, strict_json
from tests.support.stock import echo, fail, gated
from vega_celery import Snapshot, current_context

CONF = {"accept_content": ["json", "pickle"]}
HOSTILE = "[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b\u202e\r\0\ud800"
ESCAPED = r"[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b\u202e\r\x00\ud800"
unpickled = []


class Witness:
    def __reduce__(self):
        return witness, ()


def witness():
    unpickled.append(True)
    return "was unpickled"


@task(serializer="pickle")
def gives_a_pickle():
    return Witness()


@task
def reports(gate, *progress):
    current_context().progress(*progress)
    probe.hold(gate)


@task
def item(number):
    if number % 10 == 7:
        raise ValueError(f"item {number} broke")
    if number == 98:
        probe.hold("straggler")
    return number


@task
def leaves_a_child(gate):
    gated.delay(gate)


def unique():
    return uuid.uuid4().hex


def ended(handle):
    handle.get(PATIENCE, propagate=False)
    return handle


def ids(site, *filters):
    return [found["id"] for found in report(site, "ls", *filters)]


def line_of(output, text):
    (line,) = [line for line in output.splitlines() if text in line]
    return line


def order():
    inner = vega.wait_all.s([echo.s("deep")])
    branches = {"charge": echo.s(5), "stock": inner, "shipping": fail.s("no carrier")}
    return ended(vega.wait_all(branches, label="order 42"))


def test_tree_draws_each_task_under_its_parent_with_its_outcome(site):
    join = order()
    lines = run(site, "tree", join.id[:13]).splitlines()
    assert [re.split(r"(?<=\w)  +", line)[:2] for line in lines] == [
        ["✗ vega.wait_all order 42", "error"],
        ["├─ ✓ [charge] stock.echo", "success"],
        ["├─ ✓ [stock] vega.wait_all", "success"],
        ["│  └─ ✓ [0] stock.echo", "success"],
        ["└─ ✗ [shipping] stock.fail", "error"],
    ]
    assert f"{join.id}  JoinFailed: branch 'shipping'" in lines[0]
    assert lines[3].endswith('"deep"') and lines[4].endswith("ValueError: no carrier")


def test_tree_as_json_is_the_snapshots_fields_and_the_children(site):
    join = order()
    top = report(site, "tree", join.id)
    assert set(top) == {field.name for field in fields(Snapshot)} | {"children", "folded"}
    assert (top["id"], top["state"], top["folded"]) == (join.id, "error", {})
    assert top["counts"] == {"total": 3, "succeeded": 2, "failed": 1, "pending": 0}
    assert top["error"]["failures"][0]["error"] == {"type": "ValueError", "message": "no carrier"}
    assert [it["branch"] for it in top["children"]] == ["charge", "stock", "shipping"]
    assert top["children"][1]["children"][0]["data"] == "deep"


def test_tree_with_no_id_gives_the_recent_roots_newest_first(site):
    oldest, older, newest = ended(echo.delay()), order(), ended(echo.delay())
    assert [top["id"] for top in report(site, "tree", "-n", "2")] == [newest.id, older.id]
    output = run(site, "tree", "-n", "2")
    assert output.index(newest.id) < output.index(older.id) and oldest.id not in output


def test_tree_folds_below_the_depth_asked_for(site):
    lines = run(site, "tree", order().id, "--depth", "0").splitlines()
    assert lines[1:] == ["└─ … 3 below: 1 error, 2 success"]


def test_a_wide_join_shows_failures_and_stragglers_first_and_counts_the_rest(site):
    join = vega.map(item, range(100), tolerate="all")
    until(lambda: join.snapshot().counts.pending == 1)
    top = report(site, "tree", join.id)
    assert [it["state"] for it in top["children"]] == ["error"] * 5 + ["running"] + ["success"] * 3
    assert top["children"][5]["branch"] == 98
    assert top["folded"] == {"error": 5, "success": 86}
    lines = run(site, "tree", join.id).splitlines()
    assert lines[0].endswith("━━━━━━━╌ 89/100 ok, 10 failed")
    assert lines[-1] == "└─ … 91 more: 5 error, 86 success"
    assert [it["branch"] for it in report(site, "tree", join.id, "--all")["children"]] == list(range(100))


def test_every_short_id_on_a_terminal_names_its_own_task(site):
    twins = [f"abcdef01-0000-4000-8000-00000000000{number}" for number in (1, 2)]
    join = ended(vega.wait_all([echo.s().set(task_id=twins[0]), echo.s().set(task_id=twins[1]), echo.s()]))
    shown = re.findall(r"  ([0-9a-f-]{8,})(?: |$)", run(site, "tree", join.id, COLUMNS="200"), re.MULTILINE)
    assert [len(it) for it in shown] == [8, 36, 36, 8]
    assert [report(site, "show", it)["id"] for it in shown] == [node.snapshot.id for node in join.tree().walk()]


@pytest.mark.parametrize(
    ("progress", "drawn"),
    [
        ((2, 8, "pages"), "━━╌╌╌╌╌╌ 2/8 pages"),
        ((9, 8), "━━━━━━━━ 9/8"),
        ((3, 0), "  3/0"),
        ((float("nan"), 1), "  nan/1"),
        (("half", "all"), "  half/all"),
        ((None, None, "warming up"), "  warming up"),
    ],
)
def test_progress_is_a_bar_when_it_can_be(site, progress, drawn):
    handle = reports.delay("a", *progress)
    until(lambda: handle.snapshot().progress)
    assert run(site, "tree", handle.id).rstrip().endswith(drawn)


def test_watch_redraws_on_a_terminal_until_the_whole_tree_has_stopped(site):
    handle = ended(leaves_a_child.delay("a"))
    probe.noted("a")
    with child(*VEGA, "--database", site.url, "tree", handle.id, "--watch", terminal=True) as watching:
        watching.says("running")
        probe.release("a")
        before, _, last_frame = watching.ends().rpartition("\x1b[2K")
    assert "\x1b[?25h" in before, "the cursor is given back"
    assert last_frame.count("success") == 2 and "running" not in last_frame


def test_watch_gives_a_pipe_one_json_line_for_each_change(site):
    handle = gated.delay("a")
    probe.noted("a")
    with child(*VEGA, "--database", site.url, "tree", handle.id, "--watch", "--json") as watching:
        watching.says("\n")
        probe.release("a")
        assert [json.loads(line)["state"] for line in watching.ends().splitlines()] == ["running", "success"]


def test_ls_filters(site):
    tag = unique()
    done = ended(echo.apply_async(label=f"{tag} 100%_[a]?"))
    broken = ended(fail.apply_async(label=f"{tag} 100xy[a]!"))
    running = gated.apply_async(("a",), label=f"{tag} b", key=tag)
    reaches(running, "running")
    parked = echo.apply_async(label=f"{tag} b", key=tag, queue=tag, parent=running)

    def found(*filters):
        return ids(site, "--label", f"{tag}*", *filters)

    assert found() == [parked.id, running.id, broken.id, done.id]
    assert found("--state", "Running") == [running.id]
    assert found("-s", "FAILED,parked") == [parked.id, broken.id]
    assert found("-s", "success", "-s", "parked-coordinator") == [parked.id, done.id]
    assert found("--name", "echo") == found("--name", "stock.echo") == found("--name", "st*cho") == [parked.id, done.id]
    assert found("--name", "cho") == [] and found("--name", "ECHO") == [parked.id, done.id]
    assert found("--key", tag) == ids(site, "--label", f"{tag} b") == [parked.id, running.id]
    assert found("--queue", tag) == [parked.id]
    assert found("--roots", "--limit", "2") == [running.id, broken.id]
    assert ids(site, "--label", f"{tag}*100%_*") == ids(site, "--label", f"{tag}*[a]?") == [done.id]

    site.sql("UPDATE vega_tasks SET created_at = created_at - 7200 WHERE id = :id", id=done.id)
    assert found("--older-than", "90m") == [done.id]
    assert found("--since", "1h30m") == [parked.id, running.id, broken.id, done.id]
    site.sql("UPDATE vega_tasks SET finished_at = finished_at - 7200 WHERE id = :id", id=done.id)
    assert found("--since", "1h30m") == [parked.id, running.id, broken.id]
    assert found("--older-than", "7d") == []

    listed = invoke("--database", site.url, "ls", "--label", f"{tag}*", "-n", "3")
    assert listed.stdout.split("\n")[0].split() == ["ID", "STATE", "TASK", "QUEUE", "AGE", "TOOK", "DETAIL"]
    assert line_of(listed.stdout, parked.id).endswith(f"waits for key {tag}")
    assert "raise --limit" in listed.stderr


def test_ls_tells_a_person_but_not_a_pipe_that_nothing_matched(site):
    result = invoke("--database", site.url, "ls", "--label", unique())
    assert (result.stdout, result.stderr) == ("", "No task matches.\n")


def test_show_gives_the_error_with_its_traceback_and_a_cancel_with_its_cause(site):
    broken = fail.apply_async(("no stock",), meta={"order": 42})
    dependent = ended(echo.apply_async(after=broken))
    output = run(site, "show", broken.id)
    assert re.search(r'^meta +{"order": 42}\nerror +ValueError: no stock\ntraceback +Traceback', output, re.MULTILINE)
    assert "raise ValueError(message)" in output
    assert re.search(rf"reason +dep-failure\ncause +{broken.id} \(stock.fail, error\)", run(site, "show", dependent.id))


def test_arguments_are_shown_nowhere(site):
    handle = gated.delay("a", "hunter2")
    probe.noted("a")
    for command in (["show", handle.id], ["tree", handle.id], ["ls"], ["events"]):
        assert "hunter2" not in run(site, *command) + run(site, *command, "--json")


def test_large_results_and_errors_are_cut_in_text_and_whole_in_json(site):
    large, broken = ended(echo.delay(list(range(5000)))), ended(fail.delay("é" * 5000))
    assert re.search(r"\(\d\d,\d\d\d bytes\)$", run(site, "tree", large.id).rstrip())
    assert run(site, "tree", broken.id).rstrip().endswith("ValueError: " + "é" * 287 + "…")
    assert "more lines: --json has them" in run(site, "show", large.id)
    assert report(site, "show", large.id)["data"] == report(site, "tree", large.id)["data"] == list(range(5000))


def test_json_is_strict_whatever_the_result(site):
    assert report(site, "show", ended(echo.delay([float("inf"), "\x1b\x7f"])).id)["data"] == ["Infinity", "\x1b\x7f"]


def test_with_no_app_nothing_is_unpickled(site):
    handle = gives_a_pickle.delay()
    until(lambda: report(site, "show", handle.id)["state"] == "success")
    unpickled.clear()
    assert "unreadable" in report(site, "show", handle.id)["data"]
    for command in (["show", handle.id], ["tree", handle.id], ["ls"]):
        assert "(unreadable here" in run(site, *command)
    assert unpickled == []
    assert strict_json(invoke("show", handle.id, "--json", app=site.app).stdout)["data"] == "was unpickled"


def test_users_text_is_neither_markup_nor_control_codes(site):
    join = ended(
        vega.wait_all({HOSTILE: fail.s(HOSTILE), "b": echo.s(HOSTILE)}, label=HOSTILE, task_id="\x1b[2J" + unique())
    )
    branches = [node.snapshot.id for node in join.tree().children]
    for command in (["tree", join.id], ["ls"], ["events", join.id], ["show", join.id], ["show", branches[0]]):
        for output in (run(site, *command), run(site, *command, **{**TERMINAL, "COLUMNS": "600"})):
            uncoloured = re.sub(r"\x1b\[[0-9;]+m", "", output)
            assert ESCAPED in uncoloured
            assert uncoloured.replace("\n", "").isprintable()
    for command in (["show", branches[1]], ["cancel", join.id], ["tree", join.id, "--json"]):
        assert run(site, *command).replace("\n", "").isprintable()
    assert report(site, "show", join.id)["label"] == HOSTILE


@pytest.mark.parametrize("columns", [30, 60])
def test_output_fits_a_narrow_terminal_and_keeps_the_state(site, columns):
    join = ended(vega.wait_all([fail.s("長い" * 80), echo.s("x" * 200)], label="注文" * 40))
    for command in (["tree", join.id], ["ls", "-n", "3"], ["show", join.id], ["events", join.id]):
        output = run(site, *command, COLUMNS=str(columns))
        assert max(map(cell_len, output.splitlines())) <= columns
        assert "error" in output


def test_colour_is_only_for_a_terminal_that_wants_it(site):
    handle = ended(echo.delay())
    assert "\x1b[32msuccess" in run(site, "tree", handle.id, **TERMINAL)
    assert "\x1b" not in run(site, "tree", handle.id)
    assert "\x1b" not in run(site, "tree", handle.id, **TERMINAL, NO_COLOR="1")
    assert "\x1b" not in run(site, "--no-color", "tree", handle.id, **TERMINAL)


def test_an_ascii_terminal_gets_ascii(site):
    join = ended(vega.wait_all([echo.s("é")]))
    assert re.fullmatch(
        r'`- \+ \[0\] stock.echo .* "\\xe9"', run(site, "tree", join.id, charset="ascii").split("\n")[1]
    )


def test_an_id_is_exact_or_a_unique_prefix(site):
    stem = unique()
    for suffix in ("-1", "-12", "-2x"):
        echo.apply_async(task_id=stem + suffix)
    assert report(site, "show", f"{stem}-1")["id"] == f"{stem}-1"
    assert report(site, "show", f"{stem}-2")["id"] == f"{stem}-2x"
    for command in ("tree", "show", "events", "cancel", "resume"):
        ambiguous = refusal("--database", site.url, command, stem)
        assert ambiguous == f"Error: ambiguous id '{stem}': it matches {stem}-1, {stem}-12, {stem}-2x"
        for unknown in ("no-such-task", "", "%", "\0", "\udc80"):
            assert refusal("--database", site.url, command, unknown) == f"Error: unknown task {unknown!r}"


def test_events_of_one_task(site):
    broken = fail.delay()
    dependent = ended(echo.apply_async(after=broken))
    assert [it["type"] for it in report(site, "events", broken.id)] == [event.type for event in broken.events()]
    assert [it["state"] for it in report(site, "events", broken.id, "-n", "2")] == ["running", "error"]
    last = run(site, "events", dependent.id).splitlines()[-1]
    assert re.search(rf"{dependent.id}  cancelled +stock.echo \(dep-failure, from {broken.id[:8]}\)$", last)


def test_events_of_all_tasks_go_on_from_a_cursor(site):
    first, second = ended(echo.delay()), ended(echo.delay())
    recent = report(site, "events", "-n", "8")
    assert [it["task_id"] for it in recent] == [first.id] * 4 + [second.id] * 4
    assert report(site, "events", "--after", recent[3]["cursor"]) == recent[4:]


def test_following_a_task_ends_with_it(site):
    handle = gated.delay("a")
    with child(*VEGA, "--database", site.url, "events", handle.id, "--follow", "--json") as following:
        following.says("task:running")
        probe.release("a")
        states = [json.loads(line)["state"] for line in following.ends().splitlines()]
    assert states == ["idle", "queued", "running", "success"]


def test_following_everything_ends_quietly_on_ctrl_c(site):
    earlier = ended(echo.delay())
    with child(*VEGA, "--database", site.url, "events", "--follow", "-n", "1") as following:
        following.says(earlier.id)
        later = echo.delay()
        following.says(f"{later.id}  success")
        following.process.send_signal(signal.SIGINT)
        assert len(following.ends().splitlines()) == 5
