"""One of 1,000 items hangs. After a second it gets a backup, a second attempt beside the first, which wins."""

from celery import Celery

from vega_celery import Vega, current_context
from vega_celery.cli import sandbox

app = Celery("maths")
vega = Vega(app)


@vega.task
def square(number):
    ctx = current_context()
    if number == 617 and ctx.attempt == 1:
        ctx.signal.sleep(600)  # a bad disk, a dead connection: the backup's success aborts this
    return number * number


@vega.task
def total(squares):
    return sum(squares)


with sandbox.worker(app, concurrency=2):
    job = vega.map(square, range(1000), then=total.s(), backup_after=1)
    print(f"Sum of 1,000 squares: {job.get(60):,}")
    straggler = vega.handle(job.tree().children[617].snapshot.id)
    print("Item 617:", " > ".join(event.type for event in straggler.events()))
    sandbox.show(job)
