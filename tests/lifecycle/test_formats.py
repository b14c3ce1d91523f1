"""Stored forms, which every later release must read alike."""

import json
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vega_celery.lifecycle import batches, events, values
from vega_celery.lifecycle.batches import Batches
from vega_celery.lifecycle.drafts import Borrowed, Branch, Draft, Plan, Series, call_id
from vega_celery.lifecycle.states import State


@given(st.lists(st.tuples(st.none() | st.text(), st.none() | st.binary())))
def test_a_merged_value_gives_back_its_parts(parts):
    packed = values.pack(values.DICT, parts)
    assert values.shape(packed) == values.DICT
    assert list(values.unpack(packed)) == [((name or "").encode(), value or b"") for name, value in parts]


def test_a_value_that_was_not_kept_differs_from_none():
    missing = [values.DROPPED, values.FORGOTTEN, values.UNKEPT]
    assert [values.is_missing(value) for value in (*missing, None, values.IGNORED)] == [True] * 3 + [False] * 2


@pytest.mark.parametrize("headers", [True, False], ids=["in the headers", "as schema 0001 has it"])
def test_only_an_expiry_that_has_passed_is_taken_out(headers):
    expires = {"expires": "2030-01-01T00:00:00+00:00"}
    stored = values.to_json({"headers": expires} if headers else expires)
    assert values.without_expiry(stored, before=0) == stored
    assert b"expires" not in values.without_expiry(stored, before=2e9)


def test_a_plan_stores_what_differs_and_passes_over_what_it_does_not_know():
    assert Plan(need=2, tolerate=None).dump() == '{"need": 2, "tolerate": null}'
    assert Plan.load('{"need": 2, "from_a_later_release": 1}') == Plan(need=2)


def test_the_id_of_a_call_from_a_body_is_the_released_one():
    assert call_id("parent", 0, "call") == "f995866e-6588-5f3c-967c-9460dc54265d"


def test_a_batch_is_stored_under_names_that_no_class_decides():
    batch = [
        Branch('"a"', [Draft("charge", payload=b"\0\xff", key="order")]),
        Borrowed(None, "elsewhere"),
        Series(Draft("item"), [b"1", b"2"], [None, None], [None, None], True),
    ]
    stored = batches.dump(batch)
    assert batches.load(stored) == batch
    assert [entry["is"] for entry in json.loads(zlib.decompress(stored))] == ["Lane", "Borrowed", "Run"]


def test_a_wide_series_is_cut_into_batches_in_order():
    payloads = [str(number).encode() for number in range(2500)]
    cut = Batches.of([Series(Draft("item"), payloads, [None] * 2500, [None] * 2500, True)], [])
    assert len(cut.later) == 2
    assert [payload for series in cut for payload in series.payloads] == payloads


def test_an_id_that_is_given_twice_in_a_join_is_refused():
    with pytest.raises(ValueError, match="'one' is given twice"):
        Batches.of([Branch(None, [Draft("charge", "one")]) for _ in range(2)], [])


@pytest.mark.parametrize(
    ("stored", "described"),
    [
        (("queued", "retry"), ("task:queued", State.QUEUED, "retry")),
        (("parked:deps", None), ("task:parked", State.PARKED_DEPS, "deps")),
        (("task:attempt-dropped", "lost"), ("task:attempt-dropped", None, "lost")),
        (events.given_up("timer"), ("task:given-up", None, "timer")),
    ],
)
def test_a_stored_event_is_described(stored, described):
    assert events.describe(*stored) == described
