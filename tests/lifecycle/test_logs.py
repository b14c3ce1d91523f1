"""Which lines of an attempt are kept, however they are cut into parts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from vega_celery.lifecycle import logs
from vega_celery.lifecycle.logs import Excerpt, Line

RUNS = st.tuples(st.integers(1, 700), st.sampled_from([0, 200, 5000, 50_000]))


@settings(max_examples=25, deadline=None)
@given(st.lists(RUNS, min_size=1, max_size=5))
def test_the_first_and_the_last_are_kept_and_the_rest_are_counted(runs):
    logged, parts = [], []
    for length, size in runs:
        lines = [Line(b"%d %b" % (len(logged) + number, b"x" * size)) for number in range(length)]
        logged += lines
        waiting = Excerpt(lines)
        parts = [logs.load(logs.dump(part)) for part in logs.trimmed([*parts, waiting.head + waiting.tail])]
    kept = [line for part in parts for line in part]
    assert len(kept) <= 1000
    assert len(logs.dump(kept)) <= 256 * 1024
    assert sum(line.left_out > 0 for line in kept) <= 1
    assert (kept[0], kept[-1].record) == (logged[0], logged[-1].record)
    position = -1
    for line in kept:
        position += 1 + line.left_out
        assert line.record == logged[position].record
    if logs.is_within_limits(len(logged), sum(line.size for line in logged)):
        assert kept == logged


def test_any_line_fits_in_half_of_the_limit():
    worst = "\ud800" * 100_000
    assert Line.of(1e9 / 3, worst, worst, worst).size < logs.MOST_BYTES // 2
