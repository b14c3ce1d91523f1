"""With OpenTelemetry's Celery instrumentation, one call stays one trace."""

import pytest
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider

from tests.support import PATIENCE, probe, task, vega
from tests.support.stock import die, gated

provider = TracerProvider()


def instrument():
    CeleryInstrumentor().instrument(tracer_provider=provider)


@task
def traced(*_, dies=False):
    if dies:
        die("once")
    probe.note("trace", trace.get_current_span().get_span_context().trace_id)


@pytest.fixture
def tracer():
    instrument()
    yield provider.get_tracer("test")
    CeleryInstrumentor().uninstrument()


def test_a_trace_stays_whole_across_parking_joins_parcels_and_recovery(bare, tracer):
    bare.start_worker(concurrency=2, prelude=instrument, vega_lease_seconds=2)
    with tracer.start_as_current_span("another"):
        other = gated.delay("other")
    with tracer.start_as_current_span("order") as span:
        handles = [
            traced.apply_async(after=other),
            traced.apply_async(countdown=0.1),
            traced.delay(dies=True),
            vega.wait_all([other, traced.s()], then=traced.s()),
            vega.map(traced, range(64)),
        ]
    probe.release("other")
    for handle in handles:
        handle.get(PATIENCE)
    assert probe.notes("trace") == [span.get_span_context().trace_id] * 69
