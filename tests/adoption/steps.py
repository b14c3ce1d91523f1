"""Steps for Celery's canvas. Those named `plain_*` are not tracked."""

from tests.support import app, probe, task


@task(tracked=False)
def plain_add(one, other):
    return one + other


@task(tracked=False)
def plain_record(value=None, name="record"):
    probe.note(name, value)
    return value


@task(tracked=False)
def plain_gated(name):
    probe.note(name)
    probe.hold(name)
    return name


@task
def total(values):
    return sum(values)


@task
def errback(request, error, traceback):
    probe.note("errback", [request.id, type(error).__name__, len(request.args or ())])


@task
def delegates(canvas, follow=True):
    handle = app.signature(canvas).delay()
    return handle if follow else None


@task(bind=True)
def replaces(self, replacement):
    return self.replace(app.signature(replacement))
