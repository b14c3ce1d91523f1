"""The filters, in the API, the commands and the dashboard alike. The test itself plays the worker."""

import unicodedata
from datetime import timedelta

import pytest

from tests.support import by_hand, task, vega
from tests.support.commands import invoke, refusal, report, run
from tests.support.joined import child
from tests.support.stock import echo
from tests.web.conftest import Page, client_of
from vega_celery.store import indexing
from vega_celery.store.schema import LATE_INDEXES


@task(name="billing.charge")
def charge(*args, **kwargs):
    pass


@task(name="billing.charge_refund")
def refund():
    pass


def raised(error):
    try:
        raise error
    except Exception:
        return error


def raised_elsewhere(error):
    try:
        raise error
    except Exception:
        return error


@pytest.fixture
def found(bare):
    """The ids that the API finds, once the command and the dashboard have been seen to agree with it."""
    by_hand.report_for_duty()
    client = client_of(bare)

    def found(**filters):
        ids = [it.id for it in vega.find(**filters)]
        options = [f"--{name.replace('_', '-')}" + ("" if it is True else f"={it}") for name, it in filters.items()]
        page = Page(client.get("/", params={"all": 1, **{"q" if k == "search" else k: v for k, v in filters.items()}}))
        assert [it["id"] for it in report(bare, "ls", *options)] == page.rows == ids
        assert vega.count(**filters) == int(run(bare, "ls", "--count", *options)) == len(ids)
        assert f"{'Runs' if filters.get('roots') else 'Tasks'} {len(ids)} " in page.text
        return set(ids)

    return found


def test_text_is_found_in_any_case_with_any_accents_and_in_any_form(found):
    def start(task_id, **options):
        return echo.apply_async(task_id=task_id, **options).id

    emilie = start("a", label=unicodedata.normalize("NFD", "Émilie Müller"))
    ivanov, chinese = start("b", label="Иванов"), start("c", label="宁波 北京")
    keyed, chosen = start("d", key="Tenant:ACME:7"), start("Ordre-Été-9", key="Kunde Groß")
    uuid = start("5e0c3f1a-9bd7-4c21-8e55-0a1b2c3d4e5f")
    assert found(search="émilie") == found(search="MÜLLER") == found(search="Muller") == {emilie}
    assert found(label="emilie MULLER") == found(label="*müll*") == {emilie} and found(label="müller") == set()
    assert found(search="иванов") == {ivanov} and found(search="北京") == {chinese} and found(search="345") == set()
    assert found(search="acme") == {keyed} and found(search="gross") == found(search="ETE-9") == {chosen}
    assert found(label="*gross*") == found(key="tenant:acme:7") == found(search="9bd") == set()
    assert found(search="9bd7-4C21") == found(search=uuid.upper()) == found(search="5E") == {uuid}
    charged, refunded = charge.delay().id, refund.delay().id
    assert found(name="billing.charge") == found(name="Charge") == {charged} and found(name="billing.c_arge") == set()
    assert found(name="BILLING.*") == found(search="Billing.CHARGE") == {charged, refunded}
    assert [it.id for it in vega.find(name=charge)] == [charged]


def test_failures_are_found_by_error_by_their_end_and_until_they_are_resumed(bare, found):
    old, plain, cancelled, fine = (charge.delay() for _ in range(4))
    join = vega.wait_all([charge.s(), charge.s()], cancel_rest=True)
    bare.sql("UPDATE vega_tasks SET created_at = created_at - 7200")
    by_hand.fail(by_hand.claim(old), TimeoutError("Échéance dépassée"))
    by_hand.fail(by_hand.claim(plain))
    cancelled.cancel()
    assert found(since=3600) == {old.id, plain.id, cancelled.id}
    assert vega.count(since=timedelta(hours=3)) == vega.count(older_than=3600) == 7
    assert found(error="timeout") == found(error="echeance") == {old.id} and vega.count(error=TimeoutError) == 1
    assert found(error="traceback") == found(error="builtins") == set()
    by_hand.succeed(by_hand.claim(fine))
    by_hand.fail(by_hand.claim(child(join, 0)))
    family = {node.snapshot.id for node in join.tree().walk()}
    assert found(unresolved=True) == {old.id, plain.id, cancelled.id, *family}

    old.resume(), join.resume()
    assert found(unresolved=True) == found(unresolved=True, roots=True) == {plain.id, cancelled.id}
    listed = run(bare, "ls", "-s", "failed")
    assert (listed.count("error (resumed)"), listed.count("error  ")) == (3, 1)
    assert Page(client_of(bare).get("/?state=error&all=1")).text.count("error resumed") == 3
    old.forget()
    assert found(error="echeance") == set()

    for wrong, words in ({"stat": "error"}, "unknown filter 'stat'"), ({"since": "1h"}, "since must be seconds"):
        with pytest.raises(TypeError, match=words):
            vega.find(**wrong)
    assert "`vega errors` gives" in invoke("--database", bare.url, "ls", "--group", "x", code=2).stderr


def orders(*errors):
    """For each error: a task that has returned a join, whose chain's first step has raised it."""
    for error in errors:
        claim = by_hand.claim(order := echo.delay())
        with by_hand.body_of(claim):
            join = vega.wait_all([charge.s() | echo.s(), echo.s()], cancel_rest=True)
        by_hand.follow(claim, join)
        by_hand.fail(by_hand.claim(child(join, 0)), error)
        yield order


def summary(groups):
    return [(it.name, it.type, it.place.split()[-1], it.count, it.unresolved, it.tasks) for it in groups]


GROUPS = [
    ("billing.charge", "KeyError", "raised", 1, 1, 4),
    ("billing.charge", "TimeoutError", "raised_elsewhere", 1, 1, 4),
    ("billing.charge", "TimeoutError", "raised", 2, 2, 8),
]


def bad_deploy():
    errors = [raised(TimeoutError("no 1")), raised(TimeoutError("no 2")), raised_elsewhere(TimeoutError())]
    return list(orders(*errors, raised(KeyError("x"))))


def test_errors_are_grouped_and_what_failed_with_a_child_counts_under_its_error(bare, found):
    first, *_ = bad_deploy()
    *_, group = groups = vega.errors()
    assert summary(groups) == GROUPS
    assert (group.message, vega.handle(group.example_id).snapshot().name) == ("no 2", "billing.charge")
    assert group.first_seen < group.last_seen and len(found(group=group.id)) == 8
    assert summary(vega.errors(roots=True, error="timeout")) == [(*GROUPS[1][:-1], 1), (*GROUPS[2][:-1], 2)]
    first.resume()
    assert summary(vega.errors(group=group.id)) == [("billing.charge", "TimeoutError", "raised", 2, 1, 8)]
    assert [(it["id"], it["count"]) for it in report(bare, "errors", "--unresolved")][-1] == (group.id, 1)
    assert run(bare, "errors").splitlines()[-1].split()[:5] == [group.id, "2", "1", "billing.charge", "TimeoutError"]
    page = Page(client_of(bare).get("/errors"))
    assert page.rows == [it.id for it in groups] and "6 joins and parents failed with them. 1 resumed." in page.text


def test_a_large_store_of_the_first_release_is_indexed_after_its_migration(bare, found, monkeypatch):
    bad_deploy()
    emilie = echo.apply_async(label="Émilie", key="Über").id
    before = vega.errors()
    monkeypatch.setattr(indexing, "BATCH", 3)
    monkeypatch.setattr(indexing, "_UNFILLED", indexing._UNFILLED.limit(3))

    def as_first_release():
        bare.sql("UPDATE vega_tasks SET search = NULL, error_text = NULL, error_group = NULL, error_source = NULL")

    as_first_release()
    assert found(label="Émilie") == {emilie}
    assert found(search="emilie") == found(search="uber") == {emilie} and vega.errors() == before
    as_first_release()
    for name in LATE_INDEXES:
        bare.sql(f"DROP INDEX {name}")
    if bare.is_postgres:  # as a build that was cut short leaves it
        bare.sql("CREATE INDEX vega_tasks_errors ON vega_tasks (seq)")
        bare.sql("UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'vega_tasks_errors'::regclass")
    run(bare, "migrate")
    assert bare.sql("SELECT count(error_group), count(search) FROM vega_tasks") == [(16, 1)]
    catalogue = "SELECT indexdef FROM pg_indexes" if bare.is_postgres else "SELECT sql FROM sqlite_master"
    assert sum("WHERE" in (it or "") and "error_group" in it for (it,) in bare.sql(catalogue)) == 2


def test_arguments_show_by_the_readers_setting_while_the_row_has_them(bare):
    by_hand.report_for_duty()
    failed, done = charge.delay("card 4242", cents=5), charge.delay("card 1111")
    masked = charge.apply_async(["card 9999"], {"pin": 1234}, argsrepr="(<card>,)", kwargsrepr="{<pin>}")
    items = vega.map(charge, [[number, "item"] for number in range(70)])
    by_hand.fail(by_hand.claim(failed))
    by_hand.succeed(by_hand.claim(done))
    assert {it.arguments for it in vega.find()} == {None} and "4242" not in run(bare, "show", failed.id)
    assert "('card 4242',) {'cents': 5}" in run(bare, "show", failed.id, "--arguments")
    assert report(bare, "show", masked.id, "--arguments")["arguments"] == "(<card>,) {<pin>}"
    assert "erased" in invoke("--database", bare.url, "show", done.id, "--arguments").stderr
    assert "([69, 'item'],) {}" in run(bare, "ls", "--parent", items.id, "--arguments")
    assert report(bare, "ls", "--parent", items.id[:8], "--count") == 70
    assert report(bare, "cancel", "--parent", items.id[:8], "--dry-run")["matches"] == 70
    assert "nobody" in refusal("--database", bare.url, "errors", "--parent", "nobody")

    bare.configure(vega_show_arguments=True)
    shown = {it.id: it.arguments for it in vega.find()}
    assert [shown[it.id] for it in (failed, done, masked)] == ["('card 4242',) {'cents': 5}", None, "(<card>,) {<pin>}"]
    assert [it.snapshot.arguments for it in vega.handle(items.id).tree().children] == [
        f"([{number}, 'item'],) {{}}" for number in range(70)
    ]
    assert "[68] ([68, 'item'],)" in Page(client_of(bare).get("/", params={"parent": items.id})).text
    assert "0," in charge.delay([0] * 100).snapshot().arguments
    assert charge.delay("x" * 100_000).snapshot().arguments.endswith("bytes)")
    kept = charge.delay("card 7777")
    by_hand.succeed(by_hand.claim(kept))
    assert "7777" in kept.snapshot().arguments
    bare.configure(vega_show_arguments=False)
    assert vega.handle(kept.id).snapshot().arguments is None
