"""Tasks for the `floor` fixture, which runs no body."""

from tests.support import task
from tests.support.current import workflow


@task(throttle="1/h")
def hourly(value=None): ...


@task(throttle="3/h")
def thrice(value=None): ...


@task(throttle="2/h", throttle_key="crm-{account}", fair_key="{tenant}")
def push(tenant, account, contact=None): ...


@task(fair_key="{tenant}")
def serve(tenant, value=None): ...


@workflow
def process(): ...
