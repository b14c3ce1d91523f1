"""A cursor of the event stream remembers the numbers that it has passed and not yet seen."""

import pytest

from vega_celery.store.reads.stream import Cursor


def test_a_gap_is_kept_until_its_events_have_come():
    cursor = Cursor().after(1, 70).after(5, 70)
    assert str(cursor) == "5,2-4@70"
    assert str(cursor.after(3, None)) == "5,2-2@70,4-4@70"
    assert str(cursor.after(3, None).after(2, None).after(4, None)) == "5"


def test_with_one_writer_a_skipped_number_is_no_gap():
    assert str(Cursor().after(5, None)) == "5"


def test_a_cursor_is_read_back_from_its_text():
    assert str(Cursor.parse("9,2-4@70,7-7@71")) == "9,2-4@70,7-7@71"
    with pytest.raises(ValueError, match="not an event's cursor"):
        Cursor.parse("9,2-4")
