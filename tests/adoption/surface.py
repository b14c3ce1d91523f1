"""Celery's public names, each either compared by the differential test or set aside with a reason."""

import copy
import pickle

from celery.result import AsyncResult, GroupResult, ResultSet, result_from_tuple

from tests.support import PATIENCE

REQUEST = [
    *("args", "callbacks", "called_directly", "chain", "children", "chord", "correlation_id", "delivery_info"),
    *("errbacks", "eta", "expires", "group", "group_index", "headers", "hostname", "id", "ignore_result", "is_eager"),
    *("kwargs", "logfile", "loglevel", "origin", "parent_id", "properties", "replaced_task_nesting", "reply_to"),
    *("retries", "root_id", "shadow", "soft_time_limit", "stamped_headers", "stamps", "taskset", "time_limit"),
    *("timelimit", "utc", "as_execution_options"),
    *("argsrepr", "kwargsrepr", "lang", "task", "compression"),  # headers that the class does not declare
]

SETTINGS = [
    *("MaxRetriesExceededError", "OperationalError", "Request", "Strategy", "abstract", "acks_late", "acks_on_failure"),
    *("acks_on_failure_or_timeout", "acks_on_timeout", "default_retry_delay", "expires", "from_config"),
    *("ignore_result", "max_retries", "name", "priority", "rate_limit", "reject_on_worker_lost", "resultrepr_maxsize"),
    *("retry_on_worker_lost", "send_events", "serializer", "soft_time_limit", "store_errors_even_if_ignored"),
    *("throws", "time_limit", "track_started", "trail", "typing"),
]

# The methods of `Task`, and a workflow that uses each.
METHODS = {
    **dict.fromkeys(("apply_async", "s", "signature", "run", "request", "app", "AsyncResult"), "success"),
    **dict.fromkeys(("before_start", "on_success", "after_return"), "success"),
    **dict.fromkeys(("retry", "on_retry"), "retry"),
    **dict.fromkeys(("update_state", "backend"), "update_state"),
    **dict.fromkeys(("delay", "add_trail"), "delay in a body"),
    **dict.fromkeys(("push_request", "pop_request", "request_stack"), "called in place"),
    **{name: name for name in ("add_to_chord", "chunks", "map", "starmap", "si", "shadow_name", "send_event")},
    "apply": "called in place",
    "on_failure": "failure",
    "replace": "replace with a task",
    "on_replace": "replace through on_replace",
    "signature_from_request": "signature_from_request",
}


def _if_ready(look):
    return lambda result: look(result) if result.ready() else "not ready"


def _if_all_ready(look):
    """`iterdeps` raises where `look` would wait."""
    return lambda result: list(result.iterdeps()) and look(result)


def _called_back(result):
    calls = []
    result.get(PATIENCE, callback=lambda *call: calls.append(call))
    return sorted(calls, key=lambda call: repr(call[1]))


def _then(result):
    calls = []
    result.then(lambda done: calls.append(done.id), on_error=calls.append)
    return calls


def _throw(result):
    copy.copy(result).throw(KeyError("thrown"))


def _forget(result):
    """A tracked task keeps its state, so only the values are compared."""
    result.forget()
    members = getattr(result, "results", [result])
    return [[it.result if not it.failed() else None, it.backend.get_task_meta(it.id)["status"]] for it in members]


def _reading(*names):
    return {name: lambda result, name=name: getattr(result, name) for name in names}


def _calling(*names):
    return {name: lambda result, name=name: getattr(result, name)() for name in names}


def _last_line(text):
    return text and text.strip().splitlines()[-1]


def _survives(copier):
    return lambda result: [(twin := copier(result)) == result, twin.as_tuple() == result.as_tuple(), twin.ready()]


_OF_BOTH = {
    **_reading("id", "parent", "children", "supports_native_join"),
    **_calling("ready", "successful", "failed", "as_tuple"),
    "app": lambda result: result.app.main,
    "backend": lambda result: type(result.backend).__name__,
    "get": _if_ready(lambda result: result.get(PATIENCE, propagate=False)),
    "get with a callback": _if_ready(_called_back),
    "maybe_throw": _if_ready(lambda result: result.maybe_throw()),
    "then": _then,
    "pickling": _survives(lambda result: pickle.loads(pickle.dumps(result))),
    "copying": _survives(copy.copy),
    "result_from_tuple": _survives(lambda result: result_from_tuple(result.as_tuple(), result.app)),
    "equality": lambda result: [result == result.id, hash(result) == hash(result.id), str(result) == result.id],
}

# What is asked of each workflow's result, in this order.
RESULT = {
    **_reading("task_id", "state", "status", "result", "info", "ignored", "name", "args", "kwargs", "worker"),
    **_reading("retries", "queue", "TimeoutError"),
    **_calling("as_list"),
    "exists": lambda result: hasattr(AsyncResult, "exists") and result.exists(),  # from Celery 5.7 on
    "traceback": lambda result: _last_line(result.traceback),
    "date_done": lambda result: result.date_done and result.date_done.utcoffset(),
    **_OF_BOTH,
    "wait": _if_ready(lambda result: result.wait(PATIENCE, propagate=False)),
    "iterdeps": lambda result: list(result.iterdeps(intermediate=True)),
    "build_graph": lambda result: len(result.build_graph(intermediate=True)),
    "graph": lambda result: len(result.graph),
    "collect": _if_all_ready(lambda result: [value for _, value in result.collect(propagate=False)]),
    "get_leaf": _if_all_ready(lambda result: result.get_leaf()),
    "throw": _throw,
    "forget": _forget,
}


def _saved(result):
    result.save()
    restored = GroupResult.restore(result.id, app=result.app)
    values = [member.result for member in restored.results]
    result.delete()
    return [restored == result, values, GroupResult.restore(result.id, app=result.app)]


def _edited(result):
    own, (first, *rest) = ResultSet([], app=result.app), result.results
    edits = [(own.add, first), (own.update, rest), (own.remove, first.id), (own.discard, first), (ResultSet.clear, own)]
    return [edit(given) or len(own) for edit, given in edits]


GROUP_RESULT = {
    **_reading("results"),
    **_calling("waiting", "completed_count"),
    **_OF_BOTH,
    "join": _if_ready(lambda result: result.join(PATIENCE, propagate=False)),
    "join_native": _if_ready(lambda result: result.join_native(PATIENCE, propagate=False)),
    "iter_native": _if_ready(lambda result: sorted(meta["status"] for _, meta in result.iter_native(PATIENCE))),
    **dict.fromkeys(("save", "restore", "delete"), _if_ready(_saved)),
    **dict.fromkeys(("add", "update", "remove", "discard", "clear"), _edited),
    "forget": _forget,
}

CONTRIB = ["abortable", "django", "migrate", "testing"]  # in test_contrib.py

COMPARED = {
    "Task": {*SETTINGS, *METHODS},
    "Context": set(REQUEST),
    "AsyncResult": set(RESULT),
    "GroupResult": set(GROUP_RESULT),
    "contrib": set(CONTRIB),
}

_CANCELS = "it cancels on purpose, which test_canvas_cancels.py and test_options.py cover"
NOT_APPLICABLE = {
    "Task": {
        **dict.fromkeys(
            ("bind", "on_bound", "annotate", "add_around"), "it runs when the class is made, before a call"
        ),
        "start_strategy": "only a worker calls it, at its start",
        "subtask": "it is another name for signature",
        "subtask_from_request": "it is another name for signature_from_request",
    },
    "Context": dict.fromkeys(("get", "update", "clear"), "it only reads or writes the attributes that are compared"),
    "AsyncResult": {
        "maybe_reraise": "it is another name for maybe_throw",
        "revoke": _CANCELS,
        "revoke_by_stamped_headers": "it is a broadcast to live workers, and does not use the result",
    },
    "GroupResult": {"maybe_reraise": "it is another name for maybe_throw", "revoke": _CANCELS},
    "contrib": {
        "pytest": "its fixtures only wrap contrib.testing",
        "rdb": "it is a debugger, and touches no message or result",
        "sphinx": "it documents a task's function, and runs nothing",
    },
}
