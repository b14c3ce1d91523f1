"""Cancelling and resuming one task. The confirmation comes from a dry run of the very change that it asks about."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from vega_celery.calls import acting
from vega_celery.inspection import lookup
from vega_celery.lifecycle.errors import NotResumable
from vega_celery.lifecycle.states import State
from vega_celery.settle import previews
from vega_celery.settle.runs import top_of
from vega_celery.store.reads import causes, task_reads
from vega_celery.web.pages.base import Pages, redirect_to_task, requested_id


class ActionPages(Pages):
    def routes(self) -> list[Route]:
        return [
            Route("/cancel/{id:path}", self.confirm_cancel),
            Route("/cancel/{id:path}", self.cancel, methods=["POST"]),
            Route("/resume/{id:path}", self.confirm_resume),
            Route("/resume/{id:path}", self.resume, methods=["POST"]),
        ]

    def confirm_cancel(self, request: Request) -> Response:
        task = self._snapshot(request)
        found = acting.preview_cancel(self._runtime, task.id)
        return self._form(request, "cancel.html", task=task, found=found, tree=self._tree(task.id, found))

    def confirm_resume(self, request: Request) -> Response:
        task = self._snapshot(request)
        try:
            found = acting.preview_resume(self._runtime, task.id)
        except NotResumable as refusal:
            return self._refusal(request, refusal, 200)
        rows = task_reads.with_ancestors(self._runtime.database, [task.id])
        return self._form(
            request,
            "resume.html",
            task=task,
            found=found,
            tree=self._tree(task.id, found),
            is_clean_up=rows[task.id].spared,
            top_id=top_of(rows[task.id], rows.get).id,
        )

    def cancel(self, request: Request) -> Response:
        handle = self._vega.handle(requested_id(request))
        handle.cancel()
        return redirect_to_task(request, handle.id, "cancel")

    def resume(self, request: Request) -> Response:
        task_id = self._vega.handle(requested_id(request)).id
        try:
            run_id = acting.resume(self._runtime, task_id)
        except NotResumable as refusal:
            return self._refusal(request, refusal, 409)
        return redirect_to_task(request, run_id, "replayed" if run_id == task_id else "resumed")

    def _tree(self, task_id: str, found: previews.Cancel | previews.Resume | None) -> dict[State, int] | None:
        """The tree's counts, if the dry run has stopped short of its end."""
        return None if found is None or found.is_whole else causes.subtree_tally(self._runtime.database, task_id)

    def _refusal(self, request: Request, refusal: NotResumable, status: int) -> Response:
        instead = lookup.snapshots(self._runtime, [refusal.instead] if refusal.instead else [], brief=True)
        task = self._snapshot(request)
        return self._page(request, "refusal.html", status=status, task=task, refusal=str(refusal), instead=instead)
