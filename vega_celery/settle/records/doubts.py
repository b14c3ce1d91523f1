"""Finds the calls whose effect may have been reversed without an undo of their own, as a record is carried over."""

import json
from collections import defaultdict
from collections.abc import Iterator

from vega_celery.lifecycle.workflows import Call, Ruling


def noted(calls: list[Call]) -> Iterator[Call]:
    """The calls of a record that is about to be carried over, with their doubts. They lose their ties by number."""
    by_number = {call.number: call for call in calls}
    inputs = {call.number: json.loads(call.inputs) for call in calls if call.inputs}
    takers = defaultdict(list)
    for number, sources in inputs.items():
        for source in sources:
            takers[source].append(by_number[number])
    replaced = {call.replaces for call in calls}
    for call in calls:
        doubt = call.doubt
        undone = (by_number[source] for source in inputs.get(call.number, ()) if by_number[source].undo_id is not None)
        if source := next(undone, None):
            doubt = f"it was given the value of {source.name}, whose undo may have reversed it too"
        # A value that the work itself also needs, such as an order that was looked up, is no receipt for a refund.
        given_to = takers[call.number]
        if given_to and not call.ended_run and all(taker.ended_run and not taker.has_error for taker in given_to):
            doubt = f"its value went to the clean-up {given_to[0].name}, which may have reversed it"
        ruling = Ruling.PASSED.value if call.ended_run or call.number in replaced else call.ruling
        yield call._replace(doubt=doubt, ruling=ruling, inputs=None, replaces=None)
