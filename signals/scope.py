"""A scope puts tasks under one handle, so that one cancel stops them all, from any process."""

from contextlib import suppress

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("photos")
vega = Vega(app)


@vega.task
def upload(name, seconds):
    current_context().signal.sleep(seconds)
    return name


with sandbox.worker(app, concurrency=2):
    print("Cancelled after the block, by its id alone. What had finished stays finished.")
    with vega.scope("album") as album:
        small = upload.delay("small.jpg", 0)
        large = upload.delay("large.mov", 60)
        upload.apply_async(("index.html", 0), after=large)
    small.get(60)
    large.started(60)
    vega.handle(album.id).cancel()
    sandbox.show(album)

    print("\nAn exception in the block cancels its tasks.")
    with suppress(OSError), vega.scope("backup") as backup:
        upload.delay("disk.img", 60)
        raise OSError("the disk is gone")
    sandbox.show(backup)

    print("\nLeft alone, it succeeds when its tasks have ended.")
    with vega.scope("notes") as notes:
        upload.delay("notes.txt", 0)
    sandbox.show(notes)
