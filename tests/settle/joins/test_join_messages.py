"""What a join sends, and what it makes of messages that come twice or too late."""

from tests.support import PATIENCE, probe, task, until, vega
from tests.support.joined import WIDE, child, counted, counts, plain, redundant
from tests.support.stock import gated, record


@task
def grows(previous, number):
    return f"{number}" * 2000


@task(tracked=False)
def marks():
    probe.note("mark")


def drained():
    """Returns once a worker of one process has dealt with all that was sent before."""
    before = len(probe.notes("mark"))
    marks.delay()
    probe.noted("mark", before + 1)


def test_duplicate_message_is_not_a_second_arrival(bare):
    join = vega.wait_all([record.s(1, "branch"), record.s(2, "branch")], then=record.s())
    first, second = sorted(bare.take_messages(), key=lambda it: it.headers["id"] != child(join, 0).id)
    bare.start_worker(concurrency=1)
    bare.deliver(first), bare.deliver(first)
    assert until(lambda: redundant(join)) == [("duplicate", child(join, 0).id)]
    assert (counts(join), join.snapshot().state) == ((1, 0, 1), "parked:deps")
    bare.deliver(second)
    assert join.get(PATIENCE) == [1, 2]
    assert (probe.notes("branch"), probe.notes("record")) == ([1, 2], [[1, 2]])


def test_reserved_branch_that_is_cancelled_twice_counts_once(bare):
    join = vega.wait_all([gated.s("a"), record.s(), gated.s("c")], tolerate=1)
    bare.start_worker(concurrency=1)
    probe.noted("a")
    assert [child(join, 1).cancel() for _ in range(2)] == ["cancelled", "too-late"]
    probe.release("a")
    probe.noted("c")
    counted(join, 1, 1, 1)
    probe.release("c")
    assert (plain(join.get(PATIENCE)), probe.notes("record")) == (["a", "<abort>", "c"], [])


def test_wide_map_is_a_few_messages_whose_duplicates_run_nothing(bare):
    join = vega.map(record, range(WIDE), tolerate=1)
    parcels = bare.take_messages()
    assert len(parcels) == 16
    child(join, 40).cancel()
    for parcel in parcels:
        bare.deliver(parcel), bare.deliver(parcel)
    bare.start_worker(concurrency=1)
    assert plain(join.get(PATIENCE)) == [*range(40), "<abort>", *range(41, WIDE)]
    for parcel in parcels:
        bare.deliver(parcel)
    drained()
    assert sorted(probe.notes("record")) == [n for n in range(WIDE) if n != 40]


def test_messages_stay_small_through_joins_in_sequence(bare):
    stages = [vega.wait_all.s([grows.s(number) for number in range(10)]) for _ in range(6)]
    lane = record.si()
    for stage in stages:
        lane |= stage
    join = vega.wait_all([lane], then=grows.s(0), queue="measured")
    bare.start_worker(concurrency=1)
    sizes = []

    def relay():
        for message in bare.take_messages("measured"):
            sizes.append(len(message.body) + len(repr(message.headers)))
            bare.deliver(message)
        return join.ready()

    until(relay)
    assert (join.state, len(sizes) >= 62) == ("SUCCESS", True)
    assert max(sizes) < 2000
