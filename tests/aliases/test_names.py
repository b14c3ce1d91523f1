"""What `aliases` takes, and what a task answers to. Nothing here needs a worker."""

import hashlib
from contextlib import closing

import pytest
from celery import Celery
from celery.exceptions import NotRegistered

from vega_celery import SetupError, Vega
from vega_celery.lifecycle.apps import marks
from vega_celery.runtime import spellings, task_names
from vega_celery.testing import isolated


def body(value=None):
    return value


@pytest.fixture
def app():
    with closing(Celery("renamed", broker="memory://", set_as_current=False)) as app:
        Vega(app, "sqlite:////no/such/folder/store.sqlite3")
        yield app


@pytest.mark.parametrize("given", ["old", ["old"], ("old", "old"), {"old"}, iter(["old"]), ["old", "new"]])
def test_a_task_answers_to_its_alias_and_is_listed_once(app, given):
    app.vega.task(name="new", aliases=given)(body)
    assert app.tasks["old"] is app.tasks.get("old") is app.tasks["new"]
    assert "old" not in list(app.tasks)
    with pytest.raises(NotRegistered):
        app.tasks["o"]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (7, "must be a list of task names, not 7"),
        (b"old", "must be a list of task names"),
        ({"old": "new"}, "must be a list of task names"),
        ([body], "each of aliases must be a string"),
        ([""], "each of aliases must have 1 to"),
        (["vega.map"], "'vega.map' cannot be an alias"),
        (["celery.chord"], "'celery.chord' cannot be an alias"),
    ],
)
def test_bad_aliases_are_refused(app, given, says):
    with pytest.raises((TypeError, ValueError), match=says):
        app.vega.workflow(aliases=given)(body)


@pytest.mark.parametrize("is_finalized", [False, True])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("rival", ["tracked", "plain", "alias"])
def test_a_name_has_one_task_in_any_order(app, rival, order, is_finalized):
    decorators = [
        app.vega.task(name="new", aliases=["old"]),
        {
            "tracked": app.vega.task(name="old"),
            "plain": app.task(name="old", shared=False),
            "alias": app.vega.task(name="other", aliases=["old"]),
        }[rival],
    ]
    if is_finalized:
        app.finalize()
    says = "'old' is an alias of both" if rival == "alias" else "'old' is an alias of new, and also the name of a task"
    with pytest.raises(SetupError, match=says):
        for number in order:
            decorators[number](body)
        app.finalize()


def test_an_unregistered_task_frees_its_aliases(app):
    app.vega.task(name="new", aliases=["old"])(body)
    app.tasks.unregister("new")
    assert app.tasks.get("old") is None
    app.vega.task(name="old")(body)
    assert app.tasks["old"].name == "old"


def test_the_app_is_known_by_its_aliases_too(app):
    app.vega.task(name="new", aliases=["old"])(body)
    assert marks(task_names._pending(app)) >= marks(["old", "new"])
    app.finalize()
    assert {"old", "new"} <= set(task_names.registered(app))


def test_a_call_by_the_old_name_runs_in_eager_mode(app):
    app.conf.task_always_eager = True
    app.vega.task(name="new", aliases=["old"])(body)
    handle = app.signature("old", [1]).delay()
    assert (handle.get(), handle.snapshot().name) == (1, "new")


@pytest.mark.parametrize(("routed", "queue"), [([], "celery"), (["a"], "a"), (["a", "b"], "b"), (["a", "c"], "c")])
def test_a_task_with_no_route_takes_its_latest_alias_s(app, routed, queue):
    app.conf.task_routes = {name: {"queue": name} for name in routed}
    task = app.vega.task(name="c", aliases=["a", "b"])(body)
    with isolated() as runtime:
        handle, join = task.delay(1), app.vega.map(app.signature("a"), [2])
        runtime.drain()
        assert (handle.get(), join.get()) == (1, [2])
        assert [it.queue for it in app.vega.find(name="c")] == [queue] * 2


def hashed(names):
    found = spellings.Hash()
    for name in names:
        found.update(b"<", spellings.encoded(name), b">")
    return found.digest()


def plainly(names):
    return hashlib.sha256("".join(f"<{name}>" for name in names).encode()).digest()


def test_a_digest_has_every_mix_of_names():
    one, other = spellings.of_name("c", ("a", "b")), spellings.of_name("y", ("x",))
    found = spellings.every(hashed([one, "plain", other, one]))
    assert found == [plainly([it, "plain", its, it]) for it in "cab" for its in "yx"]


def test_a_digest_of_very_many_renamed_tasks_has_those_that_moved_together():
    found = spellings.every(hashed(spellings.of_name(f"c{n}", (f"a{n}", f"b{n}")) for n in range(40)))
    assert found == [plainly(f"{module}{n}" for n in range(40)) for module in "cba"]
