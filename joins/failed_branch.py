"""A branch fails. By default the join fails and names it; with `tolerate`, a `Failure` holds its place."""

from celery import Celery

from vega_celery import Failure, JoinFailed, Vega
from vega_celery.cli import sandbox

app = Celery("gallery")
vega = Vega(app)


@vega.task
def resize(name):
    if name.endswith(".txt"):
        raise ValueError(f"{name} is not an image")
    return f"small-{name}"


@vega.task
def publish(images):
    return [image for image in images if not isinstance(image, Failure)]


with sandbox.worker(app, concurrency=2):
    files = ["a.jpg", "b.txt", "c.jpg"]

    strict = vega.wait_all([resize.s(name) for name in files], then=publish.s())
    try:
        strict.get(60)
    except JoinFailed as failed:
        for failure in failed.failures:
            print(f"JoinFailed, and publish never ran. Branch {failure.branch}: {failure.error!r}")
    sandbox.show(strict)

    lenient = vega.wait_all([resize.s(name) for name in files], then=publish.s(), tolerate=1)
    print("\nWith tolerate=1, published:", lenient.get(60))
    sandbox.show(lenient)
