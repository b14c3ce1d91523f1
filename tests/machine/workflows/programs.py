"""The bodies that Hypothesis draws. They are JSON, since they are a workflow's argument."""

from hypothesis import strategies as st

from tests.machine.base import HOUR, picks, sometimes

PROMISES = ("p", "q")


def _call(kind, **parts):
    return st.fixed_dictionaries({"kind": st.just(kind), **parts})


_mostly = st.sampled_from([True, True, False])
_timeouts = st.sampled_from([None, None, HOUR, HOUR, 0])
_step = _call("step", has_undo=_mostly, is_caught=sometimes)
_sleep = _call("sleep", timeout=st.sampled_from([HOUR, 0]))
_promise = _call("promise", name=st.sampled_from(PROMISES), timeout=_timeouts, is_caught=st.booleans())
_wait = _call("wait", start=picks, timeout=_timeouts, is_caught=sometimes)
_ready, _cancel = _call("ready", start=picks), _call("cancel", start=picks)


def _program(kinds, least, most):
    calls = st.lists(st.sampled_from(kinds).flatmap(lambda kind: kind), min_size=least, max_size=most)
    return st.fixed_dictionaries({"calls": calls.map(_aim_waits), "retries": st.sampled_from([0, 0, 1, 2])})


def _aim_waits(calls):
    """Each wait, look or cancel is about an earlier start. One that has none before it gets one."""
    aimed = []
    for call in calls:
        if "start" in call and not any(it["kind"] == "start" for it in aimed):
            aimed.append({"kind": "start", "has_undo": call["start"] % 2 == 0, "program": None})
        starts = [index for index, it in enumerate(aimed) if it["kind"] == "start"]
        aimed.append(call | {"start": starts[-1 - call["start"] % len(starts)]} if "start" in call else call)
    return aimed


_children = _program([_step, _step, _step, _sleep, _promise], 1, 3)
_start = _call("start", has_undo=_mostly, program=st.none() | _children)
programs = _program([_step, _start, _wait] * 3 + [_promise, _promise, _sleep, _ready, _cancel], 3, 7)
