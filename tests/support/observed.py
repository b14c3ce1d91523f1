"""A result backend, a task base and signal receivers that note what they are told, and how the row stood then."""

from celery import Task, signals
from celery.backends.filesystem import FilesystemBackend

from tests.support import probe, vega


def stored_state(task_id):
    return str(vega.handle(task_id).snapshot().state)


def heard(task_id, what, *details):
    probe.note("heard", [task_id, what, *details])


class Backend(FilesystemBackend):
    def store_result(self, task_id, result, state, *args, **kwargs):
        if state == "SUCCESS":
            probe.note("backend", [task_id, result, stored_state(task_id)])
        return super().store_result(task_id, result, state, *args, **kwargs)


def backend_in(folder):
    (folder / "results").mkdir(exist_ok=True)
    return f"{__name__}:Backend+file://{folder}/results"


class Hooked(Task):
    def before_start(self, task_id, args, kwargs):
        heard(task_id, "before_start")

    def on_success(self, value, task_id, args, kwargs):
        heard(task_id, "on_success", value, stored_state(task_id))

    def on_failure(self, error, task_id, args, kwargs, einfo):
        heard(task_id, "on_failure", type(error).__name__)

    def on_retry(self, error, task_id, args, kwargs, einfo):
        heard(task_id, "on_retry")

    def after_return(self, state, value, task_id, args, kwargs, einfo):
        heard(task_id, "after_return", state)


def on_success(sender, **_):
    heard(sender.request.id, "task_success", stored_state(sender.request.id))


def on_prerun(task_id, **_):
    heard(task_id, "task_prerun")


def on_postrun(task_id, state, **_):
    heard(task_id, "task_postrun", state, state == "SUCCESS" and stored_state(task_id))


def hear_other_signals():
    """Those of the endings other than a success."""

    def receiver(signal, sender, task_id=None, request=None, exception=None, **_):
        heard(task_id or request.id, signal.name, sender.name, exception and type(exception).__name__)

    for signal in (signals.task_failure, signals.task_retry, signals.task_revoked):
        signal.connect(receiver, weak=False)
