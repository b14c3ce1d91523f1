"""Tells Celery of the endings that nobody has told it of."""

from typing import TYPE_CHECKING

from vega_celery.runtime import reporter
from vega_celery.store import outbox

if TYPE_CHECKING:
    from vega_celery.worker.node import Node


def report_due(node: "Node") -> None:
    while ids := outbox.take_reports(node.runtime.database):
        reporter.report(node.runtime, ids)
