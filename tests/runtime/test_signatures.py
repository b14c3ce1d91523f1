"""A step of a canvas gets the same id however often it is sent."""

from celery import Celery, chord, group

from vega_celery.runtime.celery_results import signatures

app = Celery(set_as_current=False)


def canvas():
    header = group(app.signature("one"), app.signature("two", task_id="given"), app=app)
    return chord(header, app.signature("last"), app=app)


def ids(steps):
    return [leaf["options"].get("task_id") for leaf in signatures.leaves(steps)]


def test_ids_depend_only_on_the_run_and_the_place():
    first, again, other_run = (ids(signatures.with_fixed_ids(canvas(), run, "link")) for run in ("a", "a", "b"))
    assert first == again
    assert len(set(first) - {None}) == 3
    assert set(first) & set(other_run) == {"given"}


def test_the_callers_signature_is_left_as_it_was():
    given = canvas()
    signatures.with_fixed_ids(given, "a", "link")
    assert ids(given) == [None, "given", None]
