"""A body's `except` takes the same path in the first run and in a replay by another process."""

import os
from functools import cache

import httpx
import pydantic
import pytest

from tests.support import probe
from tests.support.current import task, vega, workflow
from tests.support.waits import PATIENCE
from tests.workflows.bodies import parked
from vega_celery import current_context

MODULES = ["tests.workflows.bodies"]


class ClientError(Exception):
    pass


@cache
def made_on_first_use(name):
    return type(name, (ClientError,), {})


def download():
    raise made_on_first_use("NoSuchKey")("gone")


def fetch():
    httpx.Response(404, request=httpx.Request("GET", "http://shop.invalid")).raise_for_status()


@task
def parse(text):
    return pydantic.TypeAdapter(int).validate_python(text)


@workflow
def tells_failures_apart():
    class Declined(Exception):
        pass

    def charge():
        raise Declined(51)

    ctx = current_context()
    seen = []
    try:
        ctx.step(charge)
    except Declined as error:
        seen.append(error.args[0])
    try:
        ctx.step(fetch)
    except httpx.HTTPStatusError as error:
        seen.append(error.response.status_code)
    try:
        ctx.step(download)
    except made_on_first_use("NoSuchKey") as error:
        seen.append(str(error))
    probe.note("seen", [os.getpid(), seen])
    try:
        parse.delay(vega.promise("text").get()).get()
    except pydantic.ValidationError as error:
        probe.note("invalid", error.errors()[0]["type"])
        raise


def test_handlers_match_in_the_first_run_and_in_a_fresh_process(bare):
    first = bare.start_worker(pool="solo")
    handle = tells_failures_apart.delay()
    parked(handle)
    first.kill()
    vega.promise("text").resolve("many")
    bare.start_worker(pool="solo")
    with pytest.raises(pydantic.ValidationError, match="input_value='many'"):
        handle.get(PATIENCE)
    processes, seen = zip(*probe.notes("seen"), strict=True)
    assert len(set(processes)) > 1
    assert all(each == [51, 404, "gone"] for each in seen)
    assert probe.notes("invalid") == ["int_parsing"]
