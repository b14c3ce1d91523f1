"""How rates and keys are given, and what is refused."""

from functools import partial
from uuid import UUID

import pytest
from celery import Celery
from kombu.common import Broadcast

from tests.flow.floor import state
from tests.flow.tasks import hourly, push, serve, thrice
from tests.support import task, vega
from tests.support.joined import WIDE, written
from tests.support.stock import echo
from vega_celery import SetupError, Vega
from vega_celery.lifecycle.flow import Rate
from vega_celery.runtime import celery_private

MODULES = ["tests.flow.tasks"]
CONF = {"task_queues": [Broadcast("everyone")], "task_default_queue": "celery"}
DAY = 86400
RATES = {
    (10, 1): ["10/s", "10/sec", "10 per second", "10/seconds", " 10 / S ", "10 a second", "10 requests/s", "10.0/s"],
    (600, 60): ["600/m", "600 / minute", "600/min", "600 per minute"],
    (1000, 3600): ["1000/h", "1,000/h", "1_000/hour", "1000 calls an hour"],
    (100, DAY): ["100/d", "100 per day"],
    (1, 7 * DAY): ["1/w", "1/week"],
    (5, 10): ["5/10s", "5 / 10 seconds", "5 every 10 sec"],
    (1, 2): ["0.5/s", ".5/s", "1/2s"],
    (1, 0.25): ["1/250ms", "1/0.25s", "1 per 250 milliseconds"],
    (3, 0.001): ["3/ms"],
    (10**9, 366 * DAY): ["1,000,000,000/366d"],
}
NO_RATES = {
    "write a count and a period": [
        *("", "10", "/s", "10/", "ten/s", "10/s/s", "1,5/s", "1e3/s", "inf/s", "nan/s", "10/s\0"),
        "9" * 5000 + "/s",
    ],
    "is no unit": ["10/x", "10/month", "10/year"],
    "above 0": ["0/s", "-1/s", "-0.5/s", "5/0s", "5/-1s"],
    "must be whole, as in '5/2s'": ["2.5/s"],
    "at most 1,000,000,000": ["1,000,000,001/s", "1/367d", "1/0.5ms", "0.001/d"],
}


@task(throttle="1/h", throttle_key=lambda order: order["shop"], fair_key=lambda order: order.get("tenant"))
def by_functions(order): ...


@task(throttle="1/h", throttle_key="{0}-{region}", fair_key="{order[id]}")
def by_formats(shop, order, region="eu"): ...


@pytest.fixture(scope="module")
def unconnected():
    return Vega(Celery(set_as_current=False), "sqlite:////no/such/folder/store.sqlite3")


def stored(floor, handle):
    """The rate's count and period, the throttle key and the fair key."""
    columns = "throttle_claims, throttle_period, throttle_key, fair_key"
    return tuple(floor.sql(f"SELECT {columns} FROM vega_tasks WHERE id = :id", id=getattr(handle, "id", handle))[0])


@pytest.mark.parametrize(("rate", "texts"), RATES.items(), ids=[texts[0] for texts in RATES.values()])
def test_rates_are_read_as_people_type_them_and_shown_so_that_they_can_be_read_again(rate, texts):
    assert {text: Rate.parse(text) for text in texts} == dict.fromkeys(texts, rate)
    assert Rate.parse(str(Rate.parse(texts[0]))) == rate


@pytest.mark.parametrize("why", NO_RATES)
def test_a_rate_that_cannot_be_read_or_is_out_of_range_is_refused_when_the_task_is_defined(unconnected, why):
    for text in NO_RATES[why]:
        with pytest.raises(ValueError, match=f"throttle .* is no rate: .*{why}") as refusal:
            unconnected.task(throttle=text)(lambda: None)
        assert len(str(refusal.value)) < 300


@pytest.mark.parametrize("decorator", ["task", "workflow"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"throttle": it}, TypeError, "such as '10/s'") for it in (10, 0, 0.5, True, False, (10, 1), b"10/s")),
        ({"throttle_key": "{tenant}"}, ValueError, "throttle_key needs a throttle"),
        ({"throttle": "1/s", "throttle_key": "{account}"}, ValueError, "throttle_key .* 'account', which is no arg"),
        ({"fair_key": "{tennant.id}"}, ValueError, "fair_key .* 'tennant', which is no argument"),
        ({"fair_key": "{1}"}, ValueError, "fair_key .* '1', which is no argument"),
        ({"fair_key": "{tenant"}, ValueError, "fair_key .* is no format string"),
        ({"fair_key": ""}, ValueError, "fair_key must be a non-empty string"),
        ({"fair_key": ["tenant"]}, TypeError, "fair_key must be a format string or a function"),
    ],
)
def test_a_bad_option_is_refused_when_the_task_is_defined(unconnected, decorator, options, error, message):
    with pytest.raises(error, match=message):
        getattr(unconnected, decorator)(**options)(lambda tenant: None)


@pytest.mark.parametrize("key", ["{}-{}", "{tenant:{width}}"])
def test_a_key_that_names_no_argument_in_a_roundabout_way_is_refused_too(unconnected, key):
    with pytest.raises(ValueError, match="fair_key"):
        unconnected.task(fair_key=key)(lambda tenant: None)


def test_the_decorators_keys_are_made_from_the_arguments(floor):
    assert stored(floor, push.delay(account="eu", tenant=7)) == (2, 3600, "crm-eu", "7")
    assert stored(floor, by_formats.delay("shop", {"id": 1})) == (1, 3600, "shop-eu", "1")
    assert stored(floor, by_functions.delay({"shop": 1, "tenant": "a"})) == (1, 3600, "1", "a")
    assert stored(floor, by_functions.delay({"shop": None})) == (1, 3600, by_functions.name, None)


def test_the_calls_value_takes_the_place_of_the_decorators_and_none_turns_that_off(floor):
    uuid = UUID(int=1)
    for options, expected in [
        ({"throttle": "5/10s"}, (5, 10, "crm-eu", "a")),
        ({"throttle_key": "{account}", "fair_key": "{tenant}"}, (2, 3600, "{account}", "{tenant}")),
        ({"throttle_key": 0, "fair_key": uuid}, (2, 3600, "0", str(uuid))),
        ({"throttle": None}, (None, None, None, "a")),
        ({"throttle_key": None, "fair_key": None}, (2, 3600, "tasks.push", None)),
    ]:
        signature = push.s("a", "eu").set(**options)
        branch = floor.branches(vega.wait_all([signature]))[0]
        for handle in (push.apply_async(["a", "eu"], **options), signature.delay(), branch):
            assert stored(floor, handle) == expected


def test_odd_and_long_keys_work_and_are_told_apart(floor):
    keys = ["租户", "a\0b", "a\0c", "'; --%", "x" * 5000 + "1", "x" * 5000 + "2"]
    for key in keys * 2:
        echo.apply_async(throttle="1/h", throttle_key=key, fair_key=key)
    assert [len(begun) for begun in floor.hours(2)] == [len(keys)] * 2


def test_the_highest_and_the_slowest_rates_work(floor):
    fast = [echo.apply_async(throttle="1,000,000,000/s", throttle_key="fast").id for _ in range(2)]
    slow = [echo.apply_async(throttle="1/366d").id for _ in range(2)]
    assert floor.work() == [*fast, slow[0]]
    assert (floor.later(365 * DAY).work(), floor.later(DAY + 1).work()) == ([], slow[1:])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"throttle": "0/s"}, ValueError),
        ({"throttle": 10}, TypeError),
        ({"throttle_key": "k"}, ValueError),
        ({"throttle": "1/s", "throttle_key": ""}, ValueError),
        ({"fair_key": ""}, ValueError),
        ({"fair_key": True}, TypeError),
        ({"fair_key": len}, TypeError),
    ],
)
def test_a_bad_option_of_a_call_or_a_join_is_refused_and_nothing_is_written(floor, options, error):
    for call in (
        lambda: echo.apply_async(**options),
        lambda: vega.wait_all([echo.s(), echo.s().set(**options)]),
        lambda: vega.wait_all([echo.s()], **options),
        lambda: vega.map(echo, range(WIDE), **options),
    ):
        with pytest.raises(error, match=r"throttle|fair_key"):
            call()
    assert (written(floor), floor.out) == (0, [])


@pytest.mark.parametrize("options", [{"throttle": "1/s"}, {"throttle_key": "k"}, {"fair_key": ""}])
def test_a_scope_takes_only_a_fair_key(floor, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))), vega.scope(**options):
        echo.delay()
    assert written(floor) == 0


def test_a_key_that_does_not_fit_the_arguments_is_the_callers_error(floor):
    with pytest.raises(ValueError, match=r"fair_key .* does not fit these arguments"):
        by_formats.delay("shop", {})
    assert written(floor) == 0


def test_a_key_cannot_be_made_from_a_result_that_is_yet_to_come(floor):
    with pytest.raises((TypeError, ValueError), match="key"):
        vega.wait_all([echo.s()], then=serve.s())
    assert written(floor) == 0


def test_a_message_with_no_row_whose_key_cannot_be_made_is_claimed_only_to_fail_and_uses_no_limit(floor):
    vega.pause("celery")
    broken = floor.send_task(by_formats.name, "shop", {})
    assert floor.claim().id == broken
    assert (state(vega.handle(broken)), floor.leftovers()) == ("running", {"pauses": 1})


def test_a_broadcast_has_no_row_and_so_takes_neither_option(floor):
    with pytest.raises(ValueError, match="throttle= needs a row"):
        hourly.apply_async(queue="everyone")
    with pytest.raises(ValueError, match="fair_key= needs a row"):
        serve.apply_async(["a"], queue="everyone")
    assert floor.out == []


@task(tracked=False)
def untracked():
    pass


@pytest.mark.parametrize("option", [{"throttle": "3/s"}, {"fair_key": "acme"}])
def test_a_send_that_writes_no_row_refuses_the_options_that_it_would_ignore(floor, option):
    for send in (untracked.apply_async, partial(floor.site.app.send_task, echo.name)):
        with pytest.raises(TypeError, match=f"{next(iter(option))}= needs a row"):
            send(**option)
    assert floor.messages == []


@pytest.mark.parametrize("make", [lambda it: it.chunks([()], 1), lambda it: it.map([1]), lambda it: it.starmap([()])])
def test_celerys_ways_to_make_many_calls_in_one_task_refuse_a_throttled_task(floor, make):
    with pytest.raises(TypeError, match="past its throttle"):
        make(thrice)
    assert make(echo).task.startswith("celery.")


@pytest.mark.parametrize("option", ["throttle", "throttle_key", "fair_key"])
def test_an_option_that_is_only_an_attribute_of_a_tracked_task_is_refused(option):
    def pay(): ...

    app = Celery(set_as_current=False)
    app.conf.vega_track = ["shop.*"]
    own = Vega(app, "sqlite:////no/such/folder/store.sqlite3")
    base = type("Base", (app.Task,), {option: "2/s"})
    app.task(name="untracked", lazy=False, shared=False, **{option: "2/s"})(pay)
    for decorator in (partial(app.task, **{option: "2/s"}), partial(own.task, base=base)):
        with pytest.raises(SetupError, match=f"shop.pay has '{option}' as an attribute"):
            decorator(name="shop.pay", lazy=False, shared=False)(pay)
        celery_private.registry(app).pop("shop.pay")


def test_a_key_from_an_argument_that_is_still_to_come_is_refused_by_its_name(floor):
    with pytest.raises(ValueError, match=f"the fair_key of {serve.name} cannot be made from an argument"):
        vega.wait_all([echo.s()], then=serve.s())
