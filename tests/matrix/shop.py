"""An app in one file, as a user writes it. Tests copy it to a folder of its own, and choose its style."""

import os

import celery
from sqlalchemy import create_engine

import vega_celery
from vega_celery import Vega, current_context

STYLE, DATABASE, REDIS = (os.environ[f"SHOP_{name}"] for name in ("STYLE", "DATABASE", "REDIS"))

app = celery.Celery("shop", broker=REDIS, backend=REDIS)
app.conf.update(vega_lease_seconds=2, worker_proc_alive_timeout=60, worker_lost_wait=0.2)
if start_method := os.environ.get("SHOP_START_METHOD"):
    app.conf.worker_pool_start_method = start_method

if STYLE == "tracked-by-name":
    app.conf.vega_track = ["shop.*"]
    vega = Vega(app, DATABASE)
    task, app_task, shared_task = vega_celery.shared_task, app.task, celery.shared_task
else:
    vega = Vega(app, create_engine(DATABASE) if STYLE == "engine" else DATABASE)
    task = app_task = shared_task = vega.task


def note(what):
    with open("runs", "a") as runs:
        runs.write(f"{what}\n")


@app_task(bind=True)
def charge(self, order):
    note(f"charge {order}")
    assert self.request.id == current_context().id
    return 5900


@shared_task
def check_stock(order):
    note(f"check_stock {order}")
    return 12


@app_task
def print_invoice(parts):
    note("print_invoice")
    return f"{parts['stock']} items, {parts['charge']} cents"


@app_task
def double(number):
    return 2 * number


@task
def fulfil(order):
    note(f"fulfil {order}")
    return vega.wait_all({"charge": charge.s(order), "stock": check_stock.s(order)}, then=print_invoice.s())


@task
def double_all(count):
    return vega.map(double, range(count))


@app_task(bind=True)
def reorder(self, order):
    note(f"reorder {order}")
    return self.replace(check_stock.s(order) | double.s())


@task
def crash_once():
    note(f"attempt {current_context().attempt}")
    if current_context().attempt == 1:
        os._exit(1)
    return "recovered"
