"""Bad input raises at the call, names its cause and writes nothing. A bad outcome fails only its own task."""

import threading

import pytest
from kombu.exceptions import ContentDisallowed, EncodeError, SerializerNotInstalled

from tests.support import PATIENCE, reaches, task, vega
from tests.support.stock import add, echo
from vega_celery import PayloadTooLarge, UnknownTask

LIMIT = 10_000
CONF = {"vega_max_payload_bytes": LIMIT}
WRONG = (TypeError, ValueError)


@task(tracked=False)
def untracked():
    pass


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


class NotAnException(BaseException):
    pass


def endless():
    loop = []
    loop.append(loop)
    return loop


@task
def returns(what):
    return {"an object": object, "a loop": endless, "too much": lambda: "x" * (LIMIT + 1)}[what]()


@task
def raises(what):
    raise {
        "a lock": ValueError("with a lock", threading.Lock()),
        "no text": Unprintable(),
        "odd text": ValueError("nul \0 and \ud800"),
        "a loop": ValueError(endless()),
        "a base exception": NotAnException("odd"),
    }[what]


@task
def fills(size):
    return "x" * size


@task
def measures(parts):
    return sum(map(len, parts))


def start(**options):
    return lambda: echo.apply_async(**options)


CALLS = {
    "unknown parent": (start(parent="nobody"), UnknownTask, "parent 'nobody'"),
    "unknown dependency": (start(after=["nobody"]), UnknownTask, "dependency 'nobody'"),
    "itself as dependency": (start(task_id="me", after="me"), UnknownTask, "dependency 'me'"),
    "itself as parent": (start(task_id="me", parent="me"), UnknownTask, "parent 'me'"),
    "number as parent": (start(parent=7), TypeError, "parent.*7"),
    "number as dependency": (start(after=7), TypeError, "after.*7"),
    "None among dependencies": (start(after=[None]), TypeError, "after.*None"),
    "signature as dependency": (lambda: echo.apply_async(after=echo.s()), TypeError, "after"),
    "number as label": (start(label=7), TypeError, "label.*7"),
    "huge label": (start(label="x" * (LIMIT + 1)), PayloadTooLarge, "label"),
    "object as meta": (start(meta={"at": object()}), TypeError, "meta"),
    "loop as meta": (start(meta=endless()), WRONG, "meta"),
    "huge meta": (start(meta="x" * LIMIT), PayloadTooLarge, "meta"),
    "number as id": (start(task_id=7), TypeError, "task_id.*7"),
    "NUL in id": (start(task_id="a\0b"), ValueError, "task_id"),
    "text as countdown": (start(countdown="5"), TypeError, "countdown.*'5'"),
    "NaN as countdown": (start(countdown=float("nan")), ValueError, "countdown.*nan"),
    "endless countdown": (start(countdown=float("inf")), ValueError, "countdown.*inf"),
    "number as eta": (start(eta=5), TypeError, "eta.*5"),
    "word as expiry": (start(expires="soon"), TypeError, "expires.*soon"),
    "word as priority": (start(priority="high"), TypeError, "priority.*high"),
    "number as queue": (start(queue=7), WRONG, "queue.*7"),
    "negative time limit": (start(time_limit=-1), ValueError, "time_limit.*-1"),
    "list as headers": (start(headers=["a"]), TypeError, "headers"),
    "object in headers": (start(headers={"a": object()}), TypeError, "options"),
    "unknown serialiser": (start(serializer="morse"), SerializerNotInstalled, "morse"),
    "unknown compression": (start(compression="morse"), Exception, "morse"),
    "function name as link": (start(link="notify"), WRONG, "link"),
    "object as argument": (start(args=[object()]), EncodeError, "arguments of stock.echo"),
    "loop as argument": (start(args=[endless()]), EncodeError, "arguments of stock.echo"),
    "huge argument": (start(args=["x" * LIMIT]), PayloadTooLarge, f"vega_max_payload_bytes is {LIMIT}"),
    "text as args": (start(args="a"), TypeError, "args"),
    "missing argument": (lambda: add.delay(1), TypeError, "other"),
    "untracked branch": (lambda: vega.wait_all([echo.s(), untracked.s()]), WRONG, "untracked"),
    "untracked then": (lambda: vega.wait_all([echo.s()], then=untracked.si()), WRONG, "untracked"),
    "bad last branch": (lambda: vega.wait_all([echo.s(), echo.s(object())]), EncodeError, "stock.echo"),
    "branch after nobody": (lambda: vega.wait_all([echo.s(), echo.s().set(after="nobody")]), UnknownTask, "nobody"),
    "join under nobody": (lambda: vega.wait_all([echo.s()], parent="nobody"), UnknownTask, "nobody"),
    "scope under nobody": (lambda: vega.scope(parent="nobody").__enter__(), UnknownTask, "nobody"),
    "number as scope's label": (lambda: vega.scope(7).__enter__(), TypeError, "label.*7"),
    "unknown handle": (lambda: vega.handle("nobody"), UnknownTask, "nobody"),
    "NUL in handle": (lambda: vega.handle("a\0b"), UnknownTask, "a.*b"),
    "None as handle": (lambda: vega.handle(None), TypeError, "None"),
    "unknown state": (lambda: vega.find(state="PENDING"), ValueError, "PENDING.*queued"),
    "number as state": (lambda: vega.find(state=7), WRONG, "state.*7"),
    "number as found label": (lambda: vega.find(label=7), TypeError, "label.*7"),
    "negative limit": (lambda: vega.find(limit=-1), ValueError, "limit.*-1"),
    "None as cleared queue": (lambda: vega.clear(None), TypeError, "queue.*None"),
    "word as cursor": (lambda: vega.subscribe("start"), ValueError, "start.*cursor"),
    "huge cursor": (lambda: list(vega.subscribe("9" * 30, follow=False)), ValueError, "cursor"),
    "negative recoveries": (lambda: vega.task(max_recoveries=-1)(endless), ValueError, "max_recoveries.*-1"),
    "word as cascade_errors": (lambda: vega.task(cascade_errors="no")(endless), TypeError, "cascade_errors.*no"),
}


@pytest.mark.parametrize("case", CALLS)
def test_bad_input_is_refused_by_name_and_nothing_is_written(site, case):
    call, error, cause = CALLS[case]

    def written():
        vega.migrate()
        return [site.sql(f"SELECT count(*) FROM vega_{table}") for table in ("tasks", "events", "waits", "parcels")]

    before = written()
    with pytest.raises(error, match=cause):
        call()
    assert written() == before


@pytest.mark.parametrize(
    ("what", "error"), [("an object", EncodeError), ("a loop", EncodeError), ("too much", PayloadTooLarge)]
)
def test_a_result_that_cannot_be_stored_fails_only_its_task(site, what, error):
    bad, good = returns.delay(what), echo.delay(1)
    with pytest.raises(error, match=r"result of test_bad_input\.returns"):
        bad.get(PATIENCE)
    assert (bad.snapshot().attempt, good.get(PATIENCE)) == (1, 1)


@pytest.mark.parametrize(
    ("what", "error"),
    [
        ("a lock", ValueError),
        ("no text", Unprintable),
        ("odd text", ValueError),
        ("a loop", ValueError),
        ("a base exception", NotAnException),
    ],
)
def test_an_awkward_exception_fails_only_its_task(site, what, error):
    bad, good = raises.delay(what), echo.delay(1)
    snapshot = reaches(bad, "error")
    assert (type(snapshot.error), snapshot.attempt, good.get(PATIENCE)) == (error, 1, 1)
    assert "in raises" in snapshot.traceback


def test_a_serialiser_that_the_app_does_not_accept_fails_only_its_task(site):
    bad, good = echo.apply_async([1], serializer="pickle"), echo.delay(1)
    with pytest.raises(ContentDisallowed):
        bad.get(PATIENCE)
    assert (bad.snapshot().attempt, good.get(PATIENCE)) == (0, 1)


def test_a_merged_value_may_exceed_the_limit(site):
    assert vega.wait_all([fills.s(LIMIT - 100)] * 3, then=measures.s()).get(PATIENCE) == 3 * (LIMIT - 100)
