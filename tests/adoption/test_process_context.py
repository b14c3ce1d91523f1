"""An app that keeps its customer in a global, which is safe under prefork, and hands it on as an argument."""

import pytest
from celery import Task, chain, signals

from tests.adoption.variants import BY_NAME, shared_site
from tests.support import PATIENCE, app, probe, task, vega

CONF = BY_NAME
serving = {"customer": None}


class ForCustomer(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, {"customer": serving["customer"], **(kwargs or {})}, **options)


class Silent(Task):
    """As one that sends from `transaction.on_commit`, where no transaction is open."""

    def apply_async(self, *args, **options):
        super().apply_async(*args, **options)


def serve_each_tasks_customer():
    signals.task_prerun.connect(lambda kwargs, **_: serving.update(customer=kwargs.get("customer")), weak=False)


_shared_site = shared_site(lambda site, _: site.start_worker(concurrency=2, prelude=serve_each_tasks_customer))


@pytest.fixture
def serve():
    yield lambda customer: serving.update(customer=customer)
    serving.update(customer=None)


@task(base=ForCustomer)
def whose(*_, gate=None, fails=False, customer=None):
    if gate:
        probe.hold(gate)
    if fails:
        raise ValueError("it broke")
    return customer


@task
def errback(request, error, traceback):
    probe.note("errback", serving["customer"])


@task(tracked=False, name="legacy.replaces", base=ForCustomer, bind=True)
def replaces(self, replacement, customer=None):
    return self.replace(app.signature(replacement))


@task(base=Silent)
def silent():
    return "ran"


def test_a_step_after_a_shared_task_never_gets_that_tasks_customer(site, serve):
    serve("birch")
    whose.apply_async(kwargs={"gate": "a"}, key="rates")
    serve("ash")
    result = chain(whose.s().set(key="rates", on_conflict="share"), whose.s()).delay()
    probe.release("a")
    assert result.get(PATIENCE) is None


def test_a_joins_errback_never_runs_as_the_customer_whose_task_failed_it(site, serve):
    serve("birch")
    borrowed = whose.delay(gate="a", fails=True)
    serve("ash")
    vega.wait_all([borrowed], link_error=errback.s())
    probe.release("a")
    assert probe.noted("errback") == [None]


def test_a_joins_errback_never_runs_as_the_customer_whose_caller_cancelled_it(site, serve):
    borrowed = whose.apply_async(countdown=3600)
    vega.wait_all([borrowed], link_error=errback.s())
    serve("birch")
    borrowed.cancel()
    assert probe.noted("errback") == [None]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_step_after_a_replacement_starts_in_its_context_as_in_celery(site, serve, depth):
    serve("ash")
    first = whose.s()
    for _ in range(depth):
        first = replaces.s(first)
    assert (first | whose.s()).delay().get(PATIENCE) == "ash"


def test_a_replacement_whose_override_returns_nothing_is_followed(site):
    assert replaces.delay(silent.s()).get(PATIENCE) == "ran"
