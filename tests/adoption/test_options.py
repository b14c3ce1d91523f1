"""Nothing that a caller asks for is passed over in silence. No worker is up."""

import pytest
from celery import Celery, Task, group
from celery.result import AsyncResult

from tests.adoption.variants import no_worker, shared_site
from tests.support import app, reaches, task, vega
from tests.support.stock import echo
from vega_celery import Handle, UnknownTask, Vega, shared_task

_shared_site = shared_site(no_worker)


class Budgeted(Task):
    """Has an attribute and an option of its own, with names that would otherwise be refused."""

    deadline = None

    def apply_async(self, args=None, kwargs=None, deadline=None, **options):
        return super().apply_async(args, kwargs, **{**options, "headers": {"deadline": deadline or self.deadline}})


@task(base=Budgeted, deadline=5, team="billing")
def budgeted():
    pass


def body():
    pass


def naming(right):
    return pytest.raises(TypeError, match=rf"\b({right})\b")


CALLS = {
    "apply_async": lambda options: echo.apply_async(**options),
    "a signature": lambda options: echo.s().set(**options).delay(),
    "a chain's first step": lambda options: (echo.s().set(**options) | echo.s()).delay(),
    "a branch": lambda options: vega.wait_all([echo.s(), echo.s().set(**options)]),
    "a map's task": lambda options: vega.map(echo.s().set(**options), range(70)),
    "then": lambda options: vega.wait_all([echo.s()], then=echo.s().set(**options)),
    "a compensation": lambda options: vega.wait_all([echo.s()], compensate=echo.s().set(**options)),
}
ON_A_TASK = {
    "on_conflic": "on_conflict",
    "key_limt": "key_limit",
    "countdwon": "countdown",
    "expire": "expires",
    "deadline": "expires|time_limit",
}


@pytest.mark.parametrize("call", CALLS)
def test_a_wrong_option_on_a_task_is_refused_and_the_right_one_named(site, call):
    before = vega.find(limit=None)
    for wrong, right in ON_A_TASK.items():
        with naming(right):
            CALLS[call]({wrong: 5})
    assert vega.find(limit=None) == before


def open_join(**options):
    with vega.open_join(**options):
        pass


JOINS = {
    "wait_all": lambda **options: vega.wait_all([echo.s()], **options),
    "wait_one": lambda **options: vega.wait_one([echo.s()], **options),
    "wait_n": lambda **options: vega.wait_n(1, [echo.s()], **options),
    "map": lambda **options: vega.map(echo, [1], **options),
    "an empty map": lambda **options: vega.map(echo, [], **options),
    "open_join": open_join,
    "a signature": lambda **options: vega.wait_all.s([echo.s()], **options).delay(),
    "a nested join": lambda **options: vega.wait_all([vega.wait_all.s([echo.s()], **options)]),
}
ON_A_JOIN = {"timeout": "deadline", "dedline": "deadline", "cancel_res": "cancel_rest", "on_conflic": "on_conflict"}


@pytest.mark.parametrize("join", JOINS)
def test_a_wrong_option_on_a_join_is_refused_and_the_right_one_named(site, join):
    before = vega.find(limit=None)
    for wrong, right in ON_A_JOIN.items():
        with naming(right):
            JOINS[join](**{wrong: 5})
    assert vega.find(limit=None) == before


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("on_conflic", "on_conflict"),
        ("max_recoverys", "max_recoveries"),
        ("cascade_error", "cascade_errors"),
        ("deadline", "expires|time_limit"),
    ],
)
def test_a_wrong_option_on_the_decorator_is_refused_and_the_right_one_named(wrong, right):
    with Celery(set_as_current=False) as own:
        for decorator in (Vega(own).task, shared_task):
            with naming(right):
                decorator(name="options.refused", shared=False, **{wrong: 5})(body)


TRANSPORTS = {"MessageGroupId": "orders", "DelaySeconds": 3, "app_id": "shop", "message_id": "m1", "user_id": "me"}


@pytest.mark.parametrize("call", [CALLS["apply_async"], CALLS["a signature"], lambda it: JOINS["wait_all"](**it)])
def test_a_transports_options_reach_the_message(site, call):
    call({**TRANSPORTS, "queue": "aside"})
    (message,) = site.take_messages("aside")
    assert {name: message.properties.get(name) for name in TRANSPORTS} == TRANSPORTS


def test_a_stamp_may_have_any_name(site):
    stamped = echo.s().set(queue="aside")
    stamped.stamp(deadline="friday", lable="blue")
    stamped.delay()
    (message,) = site.take_messages("aside")
    assert message.headers["stamps"] == {"deadline": "friday", "lable": "blue"}


def test_a_base_class_keeps_its_own_attributes_and_options(site):
    budgeted.apply_async(queue="aside")
    budgeted.apply_async(queue="aside", deadline=9)
    vega.wait_all([budgeted.s().set(queue="aside", deadline=7)])
    assert [message.headers.get("deadline") for message in site.take_messages("aside")] == [5, 9, 7]
    assert budgeted.team == "billing"


REVOKES = {
    "control": lambda ids: [app.control.revoke(it) for it in ids],
    "control, with a list": lambda ids: app.control.revoke([*ids, "no such task"]),
    "control.terminate": lambda ids: app.control.terminate(ids),
    "AsyncResult": lambda ids: [AsyncResult(it, app=app).revoke() for it in ids],
}


@pytest.mark.parametrize("revoke", REVOKES)
def test_a_revoke_takes_effect_with_no_worker_up(site, revoke):
    spared = echo.delay()
    handles = [echo.delay(), echo.apply_async(countdown=3600), echo.apply_async(after=spared)]
    handles.append(join := vega.wait_all([echo.s()]))
    REVOKES[revoke]([handle.id for handle in handles])
    assert [(it.snapshot().state, it.snapshot().reason) for it in handles] == [("cancelled", "abort")] * 4
    assert (join.tree().children[0].snapshot.state, spared.snapshot().state) == ("cancelled", "queued")


def test_a_groups_revoke_takes_effect_with_no_worker_up(site):
    result = group(echo.s(1), echo.s(2)).delay()
    result.revoke()
    assert [member.state for member in result.results] == ["REVOKED"] * 2


def test_a_revoke_of_an_unknown_id_makes_no_task(site):
    app.control.revoke("not ours")
    with pytest.raises(UnknownTask):
        vega.handle("not ours")


SETTERS = {
    "attribute": lambda conf, names: setattr(conf, "vega_track", names),
    "item": lambda conf, names: conf.__setitem__("vega_track", names),
    "update": lambda conf, names: conf.update(vega_track=names),
}


@pytest.mark.parametrize("setter", SETTERS)
def test_vega_track_takes_effect_after_a_task_was_used(site, setter):
    late = app.task(name=f"late.{setter}", shared=False, lazy=False)(body)
    signature = late.s()
    assert not isinstance(late.delay(), Handle)
    SETTERS[setter](app.conf, [late.name])
    for result in (late.delay(), signature.delay()):
        assert isinstance(result, Handle)
        reaches(result, "queued")
