"""Expenses wait for a manager, and hold no worker. One is approved, one is refused, and one gets no answer."""

from celery import Celery

from vega_celery import Vega, WaitTimeout, current_context
from vega_celery.cli import sandbox

app = Celery("office")
vega = Vega(app)

WEEK = 7 * 24 * 3600


@vega.workflow
def expense(what, dollars, patience=WEEK):
    try:
        manager = vega.promise(f"approve-{what}").get(timeout=patience)
    except WaitTimeout:
        return "lapsed, since nobody answered"
    except PermissionError as refusal:
        return f"refused: {refusal}"
    return current_context().step(pay, dollars, manager)


def pay(dollars, manager):
    return f"paid ${dollars}, as {manager} approved"


with sandbox.worker(app, concurrency=1):
    claims = {"train": expense.delay("train", 80), "yacht": expense.delay("yacht", 90_000)}
    sandbox.until(lambda: all(claim.snapshot().state == "parked:deps" for claim in claims.values()))
    print("Waiting, on no worker:", ", ".join(claims))
    claims["lunch"] = expense.delay("lunch", 25, patience=0.2)

    # From any process, or from a shell: `vega resolve approve-train '"Ada"'`.
    print("Ada's approval decides:", vega.promise("approve-train").resolve("Ada"))
    print("Bob's, after hers, decides:", vega.promise("approve-train").resolve("Bob"))
    vega.promise("approve-yacht").reject(PermissionError("over the budget"))

    for what, claim in claims.items():
        print(f"{what}: {claim.get(60)}")
    sandbox.show(claims["train"])
