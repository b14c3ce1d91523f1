"""Tracking composes with whatever an existing app has done to its tasks."""

import pickle
from decimal import Decimal
from functools import partial

import pytest
from celery import Celery, Task, signals
from celery.exceptions import SoftTimeLimitExceeded, WorkerLostError
from celery.worker.request import Request
from pydantic import BaseModel

from tests.adoption.apps import app_built_by, backend_reaches, comes_to_rest, site_with_backend
from tests.support import PATIENCE, crashes, faults, path, probe, reaches
from vega_celery import Handle, SetupError, UnknownTask, Vega, current_context, shared_task

CONF = {
    "vega_track": ["shop.*"],
    "vega_max_payload_bytes": 10_000,
    "task_routes": {"shop.routed": {"queue": "aside", "priority": 3}},
    "task_annotations": {"shop.annotated": {"max_retries": 7}},
    "result_serializer": "pickle",
    "result_accept_content": ["pickle"],
    "result_extended": True,
}


class AppWide(Task):
    def __call__(self, *args, **kwargs):
        probe.note("app-wide", current_context().id)
        return super().__call__(*args, **kwargs)


class Wrapping(Task):
    def __call__(self, *args, **kwargs):
        return ["wrapped", super().__call__(*args, **kwargs)]


class CallingRun(Task):
    """As Flask's documentation has it."""

    def __call__(self, *args, **kwargs):
        return ["wrapped", self.run(*args, **kwargs)]


class Tenanted(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        probe.note("apply_async", options.get("retries", 0))
        return super().apply_async(args, kwargs, **{**options, "headers": {"tenant": "acme"}})


class NotingRequest(Request):
    def on_accepted(self, pid, time_accepted):
        probe.note("request", "accepted")
        super().on_accepted(pid, time_accepted)

    def on_failure(self, exc_info, send_failed_event=True, return_ok=False):
        probe.note("request", "failed")
        super().on_failure(exc_info, send_failed_event, return_ok)


class ClassBased(Task):
    name = "shop.class_based"

    def __init__(self, factor):
        self.factor = factor

    def run(self, value):
        return [value * self.factor, current_context().id == self.request.id]


class Order(BaseModel):
    number: int


@shared_task(name="library.shared", key="shared-{value}")
def shared(value):
    return [value, current_context().id]


def own_id(self):
    return current_context().id == self.request.id


def tenant(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    return self.request.tenant


def flaky(self):
    if self.request.retries < 2:
        raise ConnectionError
    return current_context().attempt


def next_order(order: Order) -> Order:
    return Order(number=order.number + 1)


def factorial(self, number):
    return number * self(number - 1) if number else 1


def applies(self):
    return self.app.tasks["shop.factorial"].apply([3]).get(disable_sync_subtasks=False)


def overruns():
    try:
        probe.hold("never")
    except SoftTimeLimitExceeded:
        return "cut short"


def divides_by_zero():
    return 1 / 0


def waits():
    probe.hold("a")


def dies():
    crashes.die_once("dies")
    return "recovered"


def fails_after_starting(self):
    probe.note("child", self.app.tasks["shop.waits"].delay().id)
    raise ValueError


def unstorable(kind):
    return {"large": "x" * 20_000, "not json": {Decimal(1), 2}}[kind]


def build(conf):
    app = Celery("shop", set_as_current=False, task_cls=AppWide)
    vega = Vega(app)
    app.conf.update(conf)

    def define(name, function, decorator=app.task, **options):
        decorator(name=name, shared=False, **options)(function)

    for prefix, decorator in (("shop", app.task), ("decorated", vega.task)):
        define(f"{prefix}.own_id", own_id, decorator, bind=True)
        define(f"{prefix}.wrapping", own_id, decorator, bind=True, base=Wrapping)
        define(f"{prefix}.calling_run", own_id, decorator, bind=True, base=CallingRun)
        define(f"{prefix}.tenant", tenant, decorator, bind=True, base=Tenanted)
        define(f"{prefix}.flaky", flaky, decorator, bind=True, autoretry_for=(Exception,), default_retry_delay=0)
        define(f"{prefix}.next_order", next_order, decorator, pydantic=True)
        define(f"{prefix}.factorial", factorial, decorator, bind=True)
        define(f"{prefix}.requested", divides_by_zero, decorator, Request=f"{__name__}:NotingRequest")
    for name in ("other.own_id", "shop.routed", "shop.annotated"):
        define(name, own_id, bind=True)
    define("shop.limited", own_id, bind=True, rate_limit="1/h")
    define("shop.applies", applies, bind=True)
    define("shop.overruns", overruns, soft_time_limit=0.5)
    define("shop.dies", dies)
    define("shop.dies_late", dies, acks_late=True)
    define("shop.waits", waits)
    define("shop.fails_after_starting", fails_after_starting, bind=True)
    define("shop.unstorable", unstorable)
    app.register_task(ClassBased(3))
    return app


def prepare(prelude):
    prelude()
    faults.instrument()


@pytest.fixture(scope="module")
def _shop(request, tmp_path_factory):
    with site_with_backend(request, tmp_path_factory.mktemp("shop")) as site, app_built_by(site, build) as prelude:
        site.start_worker(concurrency=2, prelude=partial(prepare, prelude))
        yield site


@pytest.fixture
def shop(_shop):
    _shop.activate()
    yield _shop
    _shop.settle_down()


@pytest.fixture
def tasks(shop):
    return shop.app.tasks


@pytest.fixture(params=["shop", "decorated"], ids=["vega_track", "vega.task"])
def either(request, tasks):
    return lambda name: tasks[f"{request.param}.{name}"]


def test_vega_track_takes_only_the_names_that_match(shop, tasks):
    tracked, other = tasks["shop.own_id"].delay(), tasks["other.own_id"].delay()
    assert (tracked.get(PATIENCE), other.get(PATIENCE)) == (True, False)
    assert (isinstance(tracked, Handle), isinstance(other, Handle)) == (True, False)
    with pytest.raises(UnknownTask):
        shop.vega.handle(other.id)


def test_a_shared_task_is_tracked_with_its_options(shop):
    handle = shared.delay(1)
    assert handle.get(PATIENCE) == [1, handle.id]
    assert handle.snapshot().key == "shared-1"


def test_a_shared_task_is_an_ordinary_one_in_an_app_with_no_vega():
    with Celery(set_as_current=False) as app:
        assert app.tasks["library.shared"].apply([1]).get() == [1, None]


def test_the_apps_task_class_runs_inside_the_attempt(either):
    handle = either("own_id").delay()
    assert handle.get(PATIENCE) is True
    assert probe.notes("app-wide") == [handle.id]


@pytest.mark.parametrize("name", ["wrapping", "calling_run"])
def test_a_custom_call_decides_the_result(either, name):
    handle = either(name).delay()
    assert handle.get(PATIENCE) == ["wrapped", True]
    assert path(handle) == ["idle", "queued", "running", "success"]


def test_a_custom_apply_async_sees_each_call_and_retry_once(either):
    assert either("tenant").delay().get(PATIENCE) == "acme"
    assert probe.notes("apply_async") == [0, 1]


def test_a_custom_request_keeps_its_hooks(either):
    with pytest.raises(ZeroDivisionError):
        either("requested").delay().get(PATIENCE)
    assert probe.noted("request", 2) == ["accepted", "failed"]


def test_autoretry_counts_attempts(either):
    assert either("flaky").delay().get(PATIENCE) == 3


def test_pydantic_models_go_in_and_out(either):
    assert either("next_order").delay(Order(number=1).model_dump()).get(PATIENCE) == {"number": 2}
    with pytest.raises(ValueError, match="number"):
        either("next_order").delay({"number": "many"}).get(PATIENCE)


def test_a_task_that_calls_itself_is_one_attempt(either):
    handle = either("factorial").delay(4)
    assert handle.get(PATIENCE) == 24
    assert handle.tree().children == []


def test_a_task_stays_an_instance_of_its_base_and_can_be_pickled(either):
    assert isinstance(either("wrapping"), Wrapping)
    assert pickle.loads(pickle.dumps(either("wrapping"))) is either("wrapping")


def test_apply_in_a_body_runs_in_place(tasks):
    handle = tasks["shop.applies"].delay()
    assert (handle.get(PATIENCE), handle.tree().children) == (6, [])


def test_a_class_based_task_keeps_its_state(tasks):
    assert tasks["shop.class_based"].delay(2).get(PATIENCE) == [6, True]


def test_annotations_apply(tasks):
    assert tasks["shop.annotated"].max_retries == 7
    assert tasks["shop.annotated"].delay().snapshot().name == "shop.annotated"


def test_a_rate_limit_holds_the_second_call_back(tasks):
    first, second = tasks["shop.limited"].delay(), tasks["shop.limited"].delay()
    first.get(PATIENCE)
    tasks["shop.own_id"].delay().get(PATIENCE)
    assert second.snapshot().state == "queued"
    assert second.cancel() == "cancelled"


def test_a_soft_time_limit_is_raised_in_the_body(tasks):
    assert tasks["shop.overruns"].delay().get(PATIENCE) == "cut short"


def test_routes_and_priorities_apply(shop, tasks):
    routed, urgent = tasks["shop.routed"].delay(), tasks["shop.routed"].apply_async(priority=0)
    sent = [(it.headers["id"], it.properties["priority"]) for it in shop.take_messages("aside")]
    assert sent == [(urgent.id, 0), (routed.id, 3)]
    assert routed.snapshot().queue == "aside"


def test_publish_signals_fire_in_the_caller_and_may_add_headers(shop, tasks):
    def add_header(headers, **_):
        headers["request_id"] = "r1"

    signals.before_task_publish.connect(add_header)
    try:
        tasks["shop.routed"].delay()
    finally:
        signals.before_task_publish.disconnect(add_header)
    assert [it.headers["request_id"] for it in shop.take_messages("aside")] == ["r1"]


def test_by_name_a_lost_task_is_not_run_again(tasks):
    handle = tasks["shop.dies"].delay()
    with pytest.raises(WorkerLostError):
        handle.get(PATIENCE)
    assert isinstance(backend_reaches(handle, "FAILURE").result, WorkerLostError)
    assert len(probe.notes("dies")) == 1


def test_by_name_a_lost_task_is_recovered_under_acks_late(tasks):
    assert tasks["shop.dies_late"].delay().get(PATIENCE) == "recovered"


def test_by_name_an_error_does_not_cascade(shop, tasks):
    reaches(tasks["shop.fails_after_starting"].delay(), "error")
    probe.release("a")
    reaches(shop.vega.handle(*probe.notes("child")), "success")


@pytest.mark.parametrize("kind", ["large", "not json"])
def test_by_name_a_result_that_only_the_backend_can_store_is_still_returned(shop, tasks, kind):
    handle = tasks["shop.unstorable"].delay(kind)
    assert handle.get(PATIENCE) == unstorable(kind)
    comes_to_rest(shop)
    assert (handle.snapshot().state, handle.snapshot().data) == ("success", None)
    assert backend_reaches(handle, "SUCCESS").result == unstorable(kind)


def test_extended_results_show_on_the_handle(tasks):
    handle = tasks["shop.factorial"].delay(3)
    backend_reaches(handle, "SUCCESS")
    assert (handle.name, list(handle.args), handle.kwargs) == ("shop.factorial", [3], {})


@pytest.mark.parametrize("order", ["vega track task", "track task vega", "task vega track", "vega task track"])
@pytest.mark.parametrize("is_used_early", [False, True], ids=["lazy", "evaluated"])
def test_the_order_of_set_up_does_not_matter(tmp_path, order, is_used_early):
    with Celery(set_as_current=False, broker="memory://") as app:
        steps = {
            "vega": lambda: Vega(app, f"sqlite:///{tmp_path}/store.sqlite3"),
            "track": lambda: app.conf.update(vega_track=["shop.*"]),
            "task": lambda: app.task(name="shop.a", shared=False, lazy=not is_used_early)(dies),
        }
        for step in order.split():
            steps[step]()
        assert app.tasks["shop.a"].delay().snapshot().state == "queued"
        app.vega.runtime.close()


def test_vega_track_may_be_set_after_the_app_is_finalised(tmp_path):
    with Celery(set_as_current=False) as app:
        Vega(app, f"sqlite:///{tmp_path}/store.sqlite3")
        task = app.register_task(ClassBased(1))
        app.conf.update(vega_track=["shop.*"])
        assert isinstance(task.AsyncResult("any"), Handle)


def test_a_wrong_vega_track_is_named():
    with Celery(set_as_current=False) as app, pytest.raises(SetupError, match="vega_track"):
        app.conf.vega_track = True
        Vega(app)
        app.task(name="shop.a", shared=False, lazy=False)(dies)
