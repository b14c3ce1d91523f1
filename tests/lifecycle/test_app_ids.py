"""The rules for which ids are one app's."""

import pytest
from celery import Celery

from vega_celery.lifecycle.apps import App, ids_of, long_beside, may_be_a_neighbour
from vega_celery.runtime import app_id

NOW = 10_000


def id_of(name="shop", broker="redis://one/0", backend="redis://one/1", **conf):
    app = Celery(name, broker=broker, backend=backend, set_as_current=False)
    app.conf.update(conf)
    return app_id.of(app)


def live(it, tasks="abc"):
    return App(it, 0, 0, NOW + 1, tasks=frozenset(tasks))


def gone(it, leases=100, tasks="abc", **more):
    return App(it, 0, 0, NOW - leases, tasks=frozenset(tasks), **more)


def caller(it, leases=0, tasks="a"):
    return App(it, NOW - leases, tasks=frozenset(tasks))


OWN, ELSEWHERE = id_of(), id_of(broker="redis://two/0", backend="redis://two/1")


def test_credentials_and_defaults_make_no_other_id():
    assert id_of(broker="redis://user:se@cret@one:6379", backend="redis://:x@one/1") == OWN
    assert id_of(broker="amqp://a;amqp://b") == id_of(broker=["pyamqp://guest@b:5672//", "amqp://a"])
    assert id_of(broker_transport_options={"global_keyprefix": "x"}) != OWN


@pytest.mark.parametrize(
    ("other", "is_own"),
    [
        (live(id_of("renamed")), True),
        (live(id_of(backend="redis://two/1")), True),
        (live(id_of("billing", backend="redis://one/2")), False),
        (caller(id_of("web", backend=None)), True),
        (caller(ELSEWHERE), True),
        (live(ELSEWHERE), False),
        (gone(ELSEWHERE, leases=2), False),
        (gone(ELSEWHERE), True),
        (gone(ELSEWHERE, beside=frozenset([OWN])), False),
        (gone(id_of("billing", "redis://two/0")), False),
        (caller(id_of("billing", "redis://two/0", "redis://two/1"), leases=100), False),
        (caller(id_of("web", "redis://two/0", None), leases=100), True),
        (caller(id_of("web", "redis://two/0", None), leases=100, tasks="x"), False),
        (caller(ELSEWHERE, tasks="x"), False),
        (caller(ELSEWHERE, tasks=""), False),
        (gone(ELSEWHERE, tasks="abxyz"), True),
        (gone(ELSEWHERE, tasks="ayz"), False),
        (gone(id_of(broker="redis://two/0", task_default_queue="renamed")), True),
        (live(id_of(backend="redis://two/1"), tasks="xyz"), False),
    ],
)
def test_whether_another_id_is_the_apps_own(other, is_own):
    assert (other.id in ids_of(live(OWN), [live(OWN), other], NOW, 1)) == is_own


def test_a_caller_does_not_join_two_apps():
    known = [live(OWN), caller(id_of("web", backend=None)), live(id_of("billing", backend="redis://one/2"))]
    assert ids_of(known[0], known, NOW, 1) == {known[0].id, known[1].id}


def test_another_apps_caller_is_not_taken_for_ones_own():
    theirs = live(id_of("billing", "redis://two/0", "redis://two/1"))
    assert ids_of(live(OWN), [live(OWN), theirs, caller(ELSEWHERE)], NOW, 1) == {OWN}


def test_an_app_that_is_renamed_and_later_moved_keeps_all_its_rows():
    known = [live(ELSEWHERE), gone(OWN), gone(id_of("first name"))]
    assert ids_of(known[0], known, NOW, 1) == {it.id for it in known}


@pytest.mark.parametrize(
    ("tasks", "waited", "waits"), [("a", 1, True), ("a", 100, False), ("x", 100, True), ("", 100, True)]
)
def test_a_link_that_cannot_be_routed_waits_for_good_unless_its_caller_has_our_tasks(tasks, waited, waits):
    other = caller(id_of(task_default_queue="other"), tasks=tasks)
    assert may_be_a_neighbour(live(OWN), other, waited, 1) == waits


def test_two_apps_are_side_by_side_only_after_a_long_time():
    assert long_beside(live(OWN), [live(OWN), live(ELSEWHERE)], NOW, 1) == {ELSEWHERE}
    assert long_beside(live(OWN), [live(OWN), App(ELSEWHERE, 0, NOW - 100, NOW + 1)], NOW, 1) == set()
