"""The contract for a workflow's body: what each call does, and what a retry or a resume keeps."""

from tests.machine.workflows.model import Entry, Task
from tests.machine.workflows.stretches import OVER


class _Leaves(Exception):
    """The name of what unwinds the body."""


class Replay:
    """The model of one stretch. It comes to the same stops as the real one."""

    def __init__(self, model, run, deviation):
        self.model, self.run, self.deviation = model, run, deviation
        self.answers = []
        self._hears = self._knows = False  # of its cancel
        self._parks_on = None
        if run.carries:
            _carry_over(run)
        run.state, run.attempts, run.is_waking = "running", run.attempts + (not run.is_waking), False
        self._stops = self._body()
        self.stop = next(self._stops)

    def go_on(self, order):
        self._hears = self._hears or order.hears
        self.stop = self._stops.send(order)

    def _body(self):
        raised = failed = None
        try:
            for index, call in enumerate(self.run.program["calls"]):
                yield "call", index
                if self.deviation[0] == index:
                    raise _Leaves({"returns": None, "raises": "KeyError"}.get(self.deviation[1], "Held"))
                entry = yield from self._answered(index, call)
                self.answers.append(entry.answer)
                if entry.answer[0] == "error" and not call.get("is_caught"):
                    failed = entry
                    raise _Leaves(entry.answer[1])
        except _Leaves as leaves:
            (raised,) = leaves.args
        yield "end", raised
        self._end(raised, failed, is_held=self.deviation[0] == index and raised != "Aborted" and not failed)
        yield OVER

    def _answered(self, index, call):
        run = self.run
        entry = run.entries.get(index) or Entry()
        if index in run.made and entry.answer:
            return entry
        self._stop_if_aborted()
        if entry.answer:
            self._record(index, entry)
        elif call["kind"] == "step":
            if index not in run.made and (call["has_undo"] or run.last_failures()):
                self._record(index, entry, is_progress=False)
                self._stop_if_aborted()
            run.step_names.setdefault(index, object())
            entry.answer = (yield "step", index).outcome
            self._record(index, entry)
            self._stop_if_aborted()
        elif call["kind"] == "start":
            self._start(index, call, entry)
        elif call["kind"] in ("ready", "cancel"):
            self._use_handle(index, call, entry)
        else:
            self._wait(index, call, entry)
        return entry

    def _record(self, index, entry, is_progress=True):
        """A write tells the body of its cancel."""
        self.run.entries[index] = entry
        self.run.made.add(index)
        entry.has_undo = self.run.call(index).get("has_undo")
        self.run.has_had_undos |= bool(entry.has_undo) and not (entry.was_carried and entry.answer[0] == "error")
        self.run.recoveries *= not is_progress
        self._knows = self.run.is_cancelled

    def _stop_if_aborted(self):
        self._knows = self._knows or (self._hears and self.run.is_cancelled)
        if self._knows:
            raise _Leaves("Aborted")

    def _start(self, index, call, entry):
        """A task is started again only when the earlier one has stopped and has been undone."""
        model, earlier = self.model, entry.task and entry.task.latest
        if earlier and earlier.state != "success" and (earlier.is_final or earlier.is_cancelled):
            runs = (earlier, *(it.latest for it in model.below(earlier)))
            if busy := next((it for it in runs if not it.is_final), None):
                self._park(busy)
            if not model.is_undone(earlier):
                entry.answer = ("error", "NotResumable")
                self._record(index, entry)
                return
        if earlier is None:
            entry.task = model.add(Task(parent=self.run, program=call["program"]))
        else:
            entry.task = model.run_again(earlier, self.run) if earlier.is_final else earlier
        entry.answer = ("value", entry.task)
        self._record(index, entry)

    def _use_handle(self, index, call, entry):
        task = entry.task = self.run.entries[call["start"]].task
        if call["kind"] == "cancel":
            entry.answer, entry.saw = (
                ("value", self.model.cancel(task)),
                "cancelled" if task.is_cancelled else task.state,
            )
        else:
            entry.answer, entry.saw = ("value", task.is_final), task.state if task.is_final else None
        self._record(index, entry)

    def _wait(self, index, call, entry):
        run, is_new = self.run, index not in self.run.made
        if call["kind"] != "sleep":
            entry.task = run.entries[call["start"]].task if call["kind"] == "wait" else self.model.promise(call["name"])
        run.entries[index] = entry
        self.model.look(run, index)
        self._record(index, entry, is_progress=is_new or entry.answer is not None)
        self._stop_if_aborted()
        if not entry.answer:
            self._park(index)

    def _park(self, on):
        self._parks_on = on
        raise _Leaves("Parked")

    def _end(self, raised, failed, is_held):
        model, run = self.model, self.run
        is_held = is_held and raised != "Parked"
        will_retry = failed and run.retries < run.program["retries"]
        if failed:
            failed.ended_run = True
        if self._knows or (run.is_cancelled and (raised == "Parked" or is_held or will_retry)):
            model.halt(run)
        elif raised == "Parked" or is_held:
            run.state, run.parked_on, run.is_held, run.is_waking = "parked:deps", self._parks_on, is_held, True
            if isinstance(run.parked_on, int):
                model.look(run, run.parked_on)
        elif will_retry:
            run.state, run.retries, run.carries = "queued", run.retries + 1, "retry"
        else:
            model.end(run, failed.answer if failed else ("value", run.id))


def _carry_over(run):
    """Drops the calls that are to be made again. A start that is made again remembers its earlier task."""
    entries, is_resume = run.entries, run.carries == "resume"
    for index, entry in list(entries.items()):
        kind = run.call(index)["kind"]
        waits = {at: it for at, it in entries.items() if run.call(at).get("start") == index}
        if entry.is_undone:
            run.step_names.pop(index, None)
            dropped = [index, *waits]
        elif kind != "start":
            dropped = [index] if entry.ended_run or not entry.answer else []
        elif _is_started_again(entry, waits.values(), is_resume):
            entry.answer, dropped = None, [at for at, it in waits.items() if it.saw]
        else:
            dropped = []
        for at in dropped:
            entries.pop(at, None)
    for entry in entries.values():
        entry.ended_run, entry.was_carried = False, entry.answer is not None
    run.made, run.carries = set(), None


def _is_started_again(entry, waits, is_resume):
    """A failure that the body went on from stands. In a resumed run, a success gets a row that reuses it."""
    if not entry.answer or entry.answer[0] == "error":
        return not entry.answer or entry.ended_run
    failures = [it for it in waits if it.saw in ("error", "cancelled")]
    if failures and not any(it.ended_run for it in failures):
        return False
    return (is_resume and entry.task.parent) or entry.task.is_cancelled or entry.task.has_failed
