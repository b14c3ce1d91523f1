"""Ask 50 suppliers for a price. Three never answer, so at the deadline the join goes on with what it has."""

from celery import Celery

from vega_celery import Failure, Vega, current_context
from vega_celery.cli import sandbox

app = Celery("buyer")
vega = Vega(app)


SILENT = {7, 23, 41}


@vega.task
def ask(supplier):
    if supplier in SILENT:
        current_context().signal.sleep(600)
    return 100 + supplier * 37 % 50


@vega.task
def choose(answers):
    prices = [answer for answer in answers if not isinstance(answer, Failure)]
    missed = [answer.branch for answer in answers if isinstance(answer, Failure)]
    return {"answers": len(prices), "best": min(prices, default=None), "missed": missed}


with sandbox.worker(app):
    tender = vega.wait_all([ask.s(supplier) for supplier in range(50)], then=choose.s(), tolerate="all", deadline=2)
    print("{answers} answers, best price {best}. Missed the deadline: {missed}".format(**tender.get(60)))
    sandbox.show(tender)
