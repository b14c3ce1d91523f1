"""Tasks with one key never overlap. `on_conflict` says what becomes of two newcomers while a holder runs."""

import multiprocessing

from celery import Celery

from vega_celery import KeyHeld, Vega, current_context
from vega_celery.cli import sandbox

app = Celery("dns")
vega = Vega(app)


may_finish = multiprocessing.Event()  # keeps the holder running until the newcomers are in


@vega.task(key="sync-{domain}")
def sync(domain):
    while not may_finish.is_set():
        current_context().signal.sleep(0.02)


def newcomer(policy):
    try:
        return sync.apply_async(("example.com",), on_conflict=policy)
    except KeyHeld:
        return None


def fate(handle, holder=None):
    if handle is None:
        return "raised KeyHeld"
    if holder is not None and handle.id == holder.id:
        return "the holder's handle"
    reason = handle.when_cancelled(60)
    return f"cancelled ({reason})" if reason else handle.snapshot().state


with sandbox.worker(app, concurrency=2):
    row = "{:<13}{:<21}{:<30}{}".format
    print(row("on_conflict", "holder", "first newcomer", "second newcomer"))
    for policy in ("queue", "drop", "replace", "latest", "share", "raise"):
        may_finish.clear()
        holder = sync.delay("example.com")
        holder.started(60)
        first, second = newcomer(policy), newcomer(policy)
        if policy == "replace":
            holder.when_cancelled(60)
            first.when_cancelled(60)
        may_finish.set()
        print(row(policy, fate(holder), fate(first, holder), fate(second, holder)))
