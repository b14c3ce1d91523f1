"""Lets a test module define its tasks once, for whichever site the process is working with."""

from celery.local import Proxy

definitions = []
site = None  # set by the fixtures in a test's process, and at start-up in a worker's

app = Proxy(lambda: site.app)
vega = Proxy(lambda: site.vega)


def task(function=None, *, tracked=True, **options):
    """`@vega.task` on every site, or `@app.task` with `tracked=False`."""

    def define(function):
        name = options.get("name") or f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        definitions.append((function, tracked, {**options, "name": name}))
        return Proxy(lambda: site.app.tasks[name])

    return define if function is None else define(function)


def workflow(function=None, **options):
    """`@vega.workflow` on every site."""
    return task(function, tracked="workflow", **options)
