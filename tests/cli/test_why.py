"""`vega why`, `vega timeline` and `vega prune`. The test itself plays the worker."""

import re
from contextlib import suppress

import pytest

from tests.support import by_hand, vega
from tests.support.commands import TERMINAL, invoke, report, run
from tests.support.stock import echo
from vega_celery.runtime import codec
from vega_celery.settle import attempts, timers
from vega_celery.settle.attempts import Ending, How
from vega_celery.store.claims import Claimant
from vega_celery.worker import running

ABORTED = "was cancelled (abort) by a request to cancel it"
RUNNING = "has been running on by-hand for T"
BROKE = "failed with ValueError: it broke"


@pytest.fixture
def why(bare):
    """The sentence, with each task as its label and each duration as T."""
    by_hand.report_for_duty()
    bare.sql("""UPDATE vega_workers SET queues = '["celery"]'""")

    def why(handle):
        sentence = re.sub(r'\S+ "(\w+)" \([\w-]+\)', r"\1", run(bare, "why", handle.id))
        return re.sub(r"\b\d[\d.dhm]*[smh]\b", "T", sentence).removesuffix(".\n")

    return why


def start(label, **options):
    return echo.apply_async(label=label, **options)


def branch(label):
    return echo.s().set(label=label)


def children(handle):
    return [vega.handle(node.snapshot.id) for node in handle.tree().children]


def end(claim, how, **ending):
    running.commit(vega.runtime, claim, Ending(how, **ending))


def wake(handle):
    vega.runtime.apply(lambda work: timers.wake(work, [handle.id], early=True))


def test_why_follows_a_task_through_its_states(bare, why):
    assert why(start("A", queue="mail")) == 'A waits in the queue "mail", which no live worker serves'
    assert why(start("A", countdown=7200)) == "A is not due for another T"
    task = start("A")
    assert why(task) == 'A waits its turn in the queue "celery", served by 1 live worker'
    bare.sql("UPDATE vega_tasks SET sent_at = 0 WHERE id = :id", id=task.id)
    assert why(task) == 'A waits for a worker to send its message to the queue "celery"'
    end(by_hand.claim(task), How.LOST, by_body=False)
    assert why(task).startswith("A waits (for attempt 2) its turn")
    claim = by_hand.claim(task, epoch=1)
    assert why(task) == f"A {RUNNING} (attempt 2). It lost attempt 1 on by-hand"
    bare.sql("UPDATE vega_workers SET expires_at = 0")
    assert why(task).startswith("A waits for a live worker to recover it from by-hand, which has gone silent.")
    by_hand.succeed(claim)
    assert why(task) == "A succeeded T ago on attempt 2. It lost attempt 1 on by-hand"
    # As a caller leaves it who dies just after the commit.
    staged, bare.is_damaged = start("A"), True
    bare.sql("UPDATE vega_tasks SET state = 'idle', sent_at = NULL, wake_at = 1 WHERE id = :id", id=staged.id)
    assert why(staged).endswith("waits for a worker to admit it, and none is up")


def test_why_follows_waits_and_then_failures_to_the_first_cause(bare, why):
    top = start("Top")
    claim = by_hand.claim(top)
    with by_hand.body_of(claim):
        join = vega.wait_all({"pay": branch("Pay"), "pack": branch("Pack")}, label="Join")
    end(claim, How.FOLLOWS, follows=join.id)
    pay, pack = children(join)
    mail = start("Mail", after=top)
    packing = by_hand.claim(pack)
    assert why(mail) == (
        "Mail waits for Top, which waits for the handle that it returned, Join, "
        f"which waits for 2 of 2 branches, among them [pack] Pack, which {RUNNING}"
    )
    by_hand.fail(packing)
    by_hand.succeed(by_hand.claim(pay))
    assert why(mail) == (
        "Mail was cancelled (dep-failure) because it waited for Top, which failed with the task whose result it "
        f"waited for, Join, which failed because of its branch [pack] Pack, which {BROKE}"
    )
    assert report(bare, "why", mail.id)["chain"] == [mail.id, top.id, join.id, pack.id]
    bare.is_damaged = True
    bare.sql("DELETE FROM vega_tasks WHERE id = :id", id=top.id)
    assert why(mail).endswith(f"waited for task ({top.id}), which has been pruned")


def test_why_tells_the_cancellations_apart(bare, why):
    top = start("Top")
    below = start("Below", parent=top)
    claim = by_hand.claim(below)
    top.cancel()
    cause = f"was cancelled (parent) because of its ancestor Top, which {ABORTED}"
    assert why(below) == f"Below {RUNNING}, though it {cause}"
    by_hand.succeed(claim)
    assert why(below) == f"Below succeeded without looking at its signal, after it {cause}"
    cleared = start("A", queue="mail")
    vega.clear("mail")
    assert why(cleared) == 'A was cancelled (queue-clear) when the queue "mail" was cleared'

    race = vega.wait_one([branch("Fast"), branch("Slow")], then=echo.s(), cancel_rest=True, label="Race")
    fast, slow = children(race)
    by_hand.succeed(by_hand.claim(fast))
    lost = "Slow was cancelled (parent) because the join Race was decided without it"
    assert why(slow) == lost
    by_hand.fail(by_hand.claim(race))
    assert (why(slow), why(race)) == (lost, f"Race {BROKE}")

    timed = vega.wait_all([branch("Late")], deadline=3600, label="Timed")
    assert why(timed).startswith("Timed waits for 1 of 1 branch (deadline in T): [0] Late, which waits its turn")
    wake(timed)
    assert why(timed) == "Timed failed at its deadline, which came before the end of Late"


def test_why_names_the_holder_of_a_key(bare, why):
    holder, first, second = (start(it, key="k") for it in ("Holder", "First", "Second"))
    claim = by_hand.claim(holder)
    straggler = by_hand.claim(start("Child", parent=holder))
    assert why(second) == f'Second waits for the key "k" behind 1 other, held by Holder, which {RUNNING}'
    dropped = start("Dropped", key="k", on_conflict="drop")
    assert why(dropped) == 'Dropped was cancelled (dedupe) in favour of Holder, which has the same key "k"'
    newest = start("Newest", key="k", on_conflict="latest")
    assert '(orphaned-intent) because the newer Newest took its place in line for the key "k".' in why(first)
    by_hand.fail(claim)
    assert f"held by Holder, which has ended, but keeps the key until the end of Child, which {RUNNING}" in why(newest)
    by_hand.halt(straggler)


def test_why_explains_gates_windows_borrowed_branches_and_open_blocks(bare, why):
    gated = vega.wait_all([branch("A")], countdown=3600, label="Gated")
    assert why(children(gated)[0]) == "A waits for the start of Gated, which is not due for another T"
    window = vega.map(echo, range(3), max_parallel=1, label="Map")
    assert "a place (max_parallel=1) in the join Map, which waits for 3 of 3 branches, among them [0]" in why(
        children(window)[2]
    )
    lent = start("Lent", countdown=3600)
    assert why(vega.wait_one([lent], label="One")) == (
        "One waits for 1 of 1 branch (it needs 1 more success): the borrowed Lent, which is not due for another T"
    )
    with suppress(KeyError), vega.open_join(label="Open") as join:
        assert why(join) == "Open waits for its block to be closed by the process that opened it"
        raise KeyError
    assert why(join) == "Open was cancelled (orphaned-intent) because its block raised"
    claim = by_hand.claim(start("Owner"))
    with by_hand.body_of(claim), vega.scope("Scope") as scope:
        assert why(scope) == f"Scope waits for its block to be closed by Owner, which {RUNNING}"
    assert why(scope) == "Scope succeeded T ago, with 0 of 0 tasks"


def test_why_shortens_a_long_trail_and_prints_no_control_code(bare, why):
    last = first = start("\x1b[2J[bold]", countdown=3600)
    for number in range(12):
        last = start(f"N{number}", after=last)
    assert why(last).startswith("N11 waits for N10, which waits for N9, which leads through 8 more tasks to N0, which")
    assert '"\\x1b[2J[bold]"' in run(bare, "why", last.id, **TERMINAL)
    assert report(bare, "why", last.id)["chain"][12] == first.id


def test_a_timeline_gives_each_attempt_a_bar_and_marks_the_slowest_branch(bare):
    join = vega.wait_all({"slow": echo.s(), "fast": echo.s()}, backup_after=60)
    slow, fast = children(join)
    by_hand.succeed(by_hand.claim(fast))
    end(by_hand.claim(slow), How.LOST, by_body=False)
    claim = by_hand.claim(slow, epoch=1)
    wake(slow)
    ((parcel_id,),) = bare.sql("SELECT id FROM vega_parcels WHERE epoch IS NOT NULL")
    vega.runtime.apply(lambda work: attempts.claim_backup(work, parcel_id, Claimant("twin", "by-hand", "by-hand")))
    end(claim, How.RETURNED, value=codec.encode(1, "json"))
    bare.sql("UPDATE vega_events SET at = seq * 10")
    for column, edge in (("created_at", "min"), ("finished_at", "max")):
        bare.sql(f"UPDATE vega_tasks SET {column} = (SELECT {edge}(at) FROM vega_events WHERE task_id = vega_tasks.id)")

    entries = {it["id"]: it for it in report(bare, "timeline", join.id)["tasks"]}
    assert entries[join.id]["held_up_by"] == slow.id
    assert [(it["state"], it["attempt"], it["is_backup"]) for it in entries[slow.id]["spans"][1:]] == [
        *[("queued", 1, False), ("running", 1, False), ("running", 1, False), ("queued", 2, False)],
        *[("running", 2, False), ("running", 3, True)],
    ]
    _, top, slowest, fastest, *_ = run(bare, "timeline", join.id).splitlines()
    assert "▒▒▒" in top and re.search("─█+░?─+2█+3█+ .* <$", slowest) and "<" not in fastest
    assert fastest.rindex("█") < slowest.index("█")
    narrow = run(bare, "timeline", join.id, COLUMNS="40", charset="ascii")
    assert "#" in narrow and max(map(len, narrow.splitlines())) <= 40


def test_prune_deletes_what_a_dry_run_counted(bare):
    done, waiting = [echo.delay() for _ in range(3)], echo.delay()
    for handle in done:
        handle.cancel()
    bare.sql("UPDATE vega_tasks SET created_at = created_at - 9e5, finished_at = finished_at - 9e5")
    assert run(bare, "prune", "--older-than", "2w") == "Deleted 0 tasks.\n"
    assert report(bare, "prune", "--older-than", "7d", "--dry-run") == {"deleted": 3, "dry_run": True}
    assert len(vega.find()) == 4
    drawn = run(bare, "prune", "--older-than", "7d", **TERMINAL)
    assert "3 deleted" in drawn and "━" in drawn and drawn.endswith("Deleted 3 tasks.\n")
    assert [it.id for it in vega.find()] == [waiting.id]
    assert "not a duration" in invoke("--database", bare.url, "prune", "--older-than", "-1d", code=2).stderr
