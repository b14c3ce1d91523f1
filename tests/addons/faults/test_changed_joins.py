"""A changed join's `then` is reused under each add-on's headers, and never for another tenant."""

import pytest

from tests.addons import packages
from tests.support import probe, task, vega
from tests.support.current import workflow
from tests.support.waits import PATIENCE
from tests.workflows.bodies import held, work

MODULES = ["tests.workflows.bodies"]


@task
def report():
    probe.note("reports", packages.installed.customer())
    return packages.installed.customer()


@workflow(bind=True)
def imports(self, customers, then_customers=None):
    reports = []
    for customer in customers:
        with packages.installed.acting_for(customer):
            join = vega.wait_all([work.s(f"import {customer} {self.request.args}")], then=report.si())
        reports.append(join.get())
    if then_customers:
        raise self.retry(args=[then_customers], countdown=0)
    return reports


def start(*customers):
    return imports.delay(*customers).id


def test_the_headers_of_a_trace_are_no_difference(site):
    run = vega.handle(site.in_caller(start, ["ash"], ["ash"]))
    assert len(run.get(PATIENCE)) == len(probe.notes("reports")) == 1


@pytest.mark.parametrize("_site_with_addon", [packages.Tenants], indirect=True)
@pytest.mark.parametrize(("ruling", "first"), [("repeat", "birch"), ("reuse", "ash")])
def test_another_tenants_then_is_in_doubt(site, ruling, first):
    run = vega.handle(site.in_caller(start, ["ash"], ["birch", "ash"]))
    assert "other headers" in str(held(run))
    assert run.resume(**{ruling: "vega.wait_all"}).get(PATIENCE) == [first, "ash"]
    assert probe.notes("reports") == ["ash", first]
