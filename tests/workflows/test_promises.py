"""Promises, with and without workflows."""

import pickle
import threading

import pytest
from kombu.exceptions import EncodeError
from sqlalchemy import text

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.stock import echo, fail, record
from tests.support.waits import PATIENCE, reaches, until
from tests.workflows.bodies import parked
from vega_celery import JoinFailed, NotResumable, PayloadTooLarge, Promise, TaskCancelled

CONF = {"vega_max_payload_bytes": 10_000}


@pytest.mark.parametrize("name", ["paid-42", "Émilie's %s; \n--", "é" * 512])
def test_a_name_gives_one_promise_and_the_first_decision_wins(site, name):
    promise = vega.promise(name)
    snapshot = promise.snapshot()
    assert (snapshot.state, snapshot.parent_id, snapshot.label, promise.ready()) == ("parked:deps", None, name, False)
    assert [vega.promise(name).resolve([1]), promise.resolve(2), promise.reject(ValueError())] == [True, False, False]
    for same in (promise, vega.handle(promise.id), pickle.loads(pickle.dumps(promise))):
        assert (type(same), same.get(PATIENCE)) == (Promise, [1])


def test_names_are_apart_from_ids_and_a_rejection_is_raised(site):
    handle = echo.apply_async([1], task_id="same")
    assert vega.promise("same").reject(KeyError("card")) is True
    with pytest.raises(KeyError, match="card"):
        vega.promise("same").get(PATIENCE)
    with pytest.raises(NotResumable, match="promise"):
        vega.promise("same").resume()
    assert handle.get(PATIENCE) == 1


def test_of_many_who_decide_at_once_one_wins(site):
    answers = {}

    def decide(number):
        answers[number] = site.vega.promise("contested").resolve(number)

    threads = [threading.Thread(target=decide, args=[number]) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [number for number in range(8) if answers[number]] == [vega.promise("contested").get(PATIENCE)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vega.promise(""), ValueError, "name of a promise"),
        (lambda: vega.promise(42), TypeError, "name of a promise must be a string"),
        (lambda: vega.promise("bad").resolve("x" * 10_001), PayloadTooLarge, "promise 'bad'.*vega_max_payload_bytes"),
        (lambda: vega.promise("bad").resolve(object()), EncodeError, "promise 'bad' cannot be serialised"),
        (lambda: vega.promise("bad").reject("declined"), TypeError, "takes an exception"),
    ],
)
def test_bad_input_names_its_cause_and_decides_nothing(site, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert vega.promise("bad").state not in ("SUCCESS", "FAILURE")


@task
def returns_promise(name):
    return vega.promise(name)


def test_it_works_wherever_a_handle_does(site):
    promise = vega.promise("anywhere")
    handles = [
        echo.apply_async([1], after=promise),
        vega.wait_all([promise, echo.s(2)]),
        returns_promise.delay("anywhere"),
    ]
    for handle in handles:
        reaches(handle, "parked:deps")
    promise.resolve("yes")
    assert [handle.get(PATIENCE) for handle in handles] == [1, ["yes", 2], "yes"]


def test_no_waiter_touches_it_and_no_compensation_waits_for_it(site):
    promise = vega.promise("untouched")
    with pytest.raises(JoinFailed):
        vega.wait_all([promise], deadline=0.01, cancel_rest=True).get(PATIENCE)
    vega.wait_all([promise, fail.s()], cancel_rest=True, compensate=record.si("compensated"))
    assert probe.noted("record") == ["compensated"]
    assert vega.wait_one([promise, echo.s(1)], cancel_rest=True).get(PATIENCE) == 1
    follower = returns_promise.delay("untouched")
    reaches(follower, "parked:deps")
    follower.cancel()
    echo.apply_async(after=promise)
    assert (vega.clear("celery"), promise.snapshot().state) == (1, "parked:deps")


@workflow
def waits_for(name, timeout=None):
    return vega.promise(name).get(timeout)


def test_its_own_cancel_ends_its_waiters(site):
    handle = waits_for.delay("withdrawn")
    parked(handle)
    assert (vega.promise("withdrawn").cancel(), vega.promise("withdrawn").resolve()) == ("cancelled", False)
    with pytest.raises(TaskCancelled):
        handle.get(PATIENCE)


@pytest.mark.parametrize("is_new", [True, False])
def test_in_a_transaction_a_decision_takes_effect_with_the_commit(site, is_new):
    name = f"staged {is_new}"
    handle = None if is_new else waits_for.delay(name)
    is_new or parked(handle)
    engine = site.engine()
    for value, end in (("rolled back", "rollback"), ("committed", "commit")):
        with engine.connect() as connection:
            connection.execute(text("CREATE TABLE IF NOT EXISTS payments (id int)"))
            connection.execute(text("INSERT INTO payments VALUES (1)"))
            with vega.transaction(connection):
                assert vega.promise(name).resolve(value) is None
                assert vega.promise(name).reject(ValueError()) is None
                follower = echo.apply_async([value], after=vega.promise(name))
            assert is_new or not vega.promise(name).ready()
            getattr(connection, end)()
    engine.dispose()
    assert vega.promise(name).resolve("later") is False
    assert (handle or waits_for.delay(name)).get(PATIENCE) == follower.get(PATIENCE) == "committed"


def test_a_staged_decision_wakes_its_waiter_by_itself(site):
    handle = waits_for.delay("by itself")
    parked(handle)
    engine = site.engine()
    with engine.begin() as connection, vega.transaction(connection):
        vega.promise("by itself").reject(KeyError("card"))
    engine.dispose()
    with pytest.raises(KeyError):
        handle.get(PATIENCE)


def test_it_is_pruned_once_received_or_forgotten_or_when_it_is_old_and_nothing_waits(site):
    names = ["unreceived", "received", "followed", "forgotten", "idle", "awaited", "dependency"]
    promises = {name: vega.promise(f"pruned {name}") for name in names}
    waiter = waits_for.delay("pruned awaited")
    parked(waiter)
    echo.apply_async(after=promises["dependency"])
    for name in names[:4]:
        promises[name].resolve()
    promises["received"].get(PATIENCE)
    waits_for.delay("pruned followed").get(PATIENCE)
    promises["forgotten"].forget()

    def left():
        return [name for name in names if promises[name].exists()]

    vega.prune(3600)
    assert left() == names
    until(lambda: vega.prune(0) == 0)
    assert left() == ["unreceived", "awaited", "dependency"]
    assert (promises["idle"].resolve(1), promises["idle"].snapshot().label) == (True, "pruned idle")
