"""Composes a call's message under `task_always_eager`, where Celery makes none."""

from typing import Any

from vega_celery.calls.composing import Recorder
from vega_celery.runtime import celery_private
from vega_celery.runtime.broker import uncomposed
from vega_celery.runtime.celery_results import inheriting
from vega_celery.runtime.tracked import Tracked

_ONLY_EAGER = ("throw", "loglevel", "logfile", "add_to_parent", "result_cls", "router", "route_name", "is_eager")


def eagerly(task: Tracked, args: Any, kwargs: Any, *, task_id: str, producer: Recorder, **given: Any) -> Any:
    """A `Send` for eager mode, in which Celery calls no `send_task` and fires no publish signal."""
    app = task.app
    caller = app.current_worker_task
    given["shadow"] = given.get("shadow") or task.shadow_name(args, kwargs, given)  # type: ignore[func-returns-value]
    given = {**celery_private.default_options(task), **given}
    args, kwargs = celery_private.prepared_arguments(task, args, kwargs, given["serializer"])
    if caller:
        given = {"parent_id": caller.request.id, "root_id": caller.request.root_id, **given}
    to_route = {name: value for name, value in given.items() if name not in _ONLY_EAGER}
    route_name = given.get("route_name") or task.name
    routed = app.amqp.router.route(to_route, route_name, args, kwargs, task)  # type: ignore[arg-type]
    body, publish_options = uncomposed.compose(app, task_id, task.name, args, kwargs, routed)
    inheriting.rewrite(publish_options["headers"])
    producer.publish(body, **publish_options)
    result = task.AsyncResult(task_id)
    result.ignored = given["ignore_result"]
    return caller.add_trail(result) if caller and given.get("add_to_parent", True) else result
