"""What `vega why` adds to its sentence: what has happened to a task before, and what is left to do about it.

A remark is a sentence made of clauses. Users' text in it is not escaped.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from vega_celery.inspection import lookup, phrases, spans
from vega_celery.inspection.clauses import Reader
from vega_celery.inspection.records import CallName
from vega_celery.inspection.subjects import Clause, Subject, cut
from vega_celery.lifecycle.states import State
from vega_celery.lifecycle.waits import WaitKind
from vega_celery.lifecycle.workflows import Answer
from vega_celery.runtime.core import Runtime
from vega_celery.store.reads import causes, step_reads
from vega_celery.store.reads.task_reads import Found

_MOST_NAMED = 3

Remark = list[Clause]


class Remarks:
    def __init__(self, runtime: Runtime, reader: Reader, subjects: list[Subject]) -> None:
        """`subjects` are the tasks that the sentence explains, from the one that was asked about."""
        self._runtime = runtime
        self._database = runtime.database
        self._reader = reader
        self._subjects = subjects

    def __iter__(self) -> Iterator[Remark]:
        last = self._subjects[-1]
        first = self._subjects[0].task
        yield from self._stories()
        if first.is_resumed:
            yield from self._resumed(self._subjects[0])
        yield from self._failed_compensations(self._subjects[0])
        if last.task.is_held:
            resume, cancel = (self._command(action, last.task.id) for action in ("resume", "cancel"))
            if last.task.is_workflow:
                yield [Clause(f"{resume} replays this same run, and {cancel} ends it and runs its undos")]
            else:
                yield [Clause(f"{resume} sends it again, for a worker that knows its name or has it as an alias")]
        is_ready = last.task.held_by is not None or last.task.state is State.QUEUED
        if is_ready and last.task.queue in self._reader.queues.paused:
            yield [Clause(f"`vega unpause {_argument(last.task.queue)}` ends the pause")]
        if last.task.is_promise and not last.task.state.is_final:
            yield from self._undecided(last)
        ended = [
            subject
            for subject in self._subjects
            if subject.task.is_workflow and subject.task.state in (State.ERROR, State.CANCELLED)
        ]
        if not ended:
            return
        yield from (self._undoing(subject) for subject in ended if subject.row.compensates)
        ids = [subject.task.id for subject in ended]
        failed = step_reads.failed_undos(self._database, ids, _MOST_NAMED)
        yield from self._each(failed, self._failed_undo, "undo", "failed too")
        missing = step_reads.without_undo(self._database, ids, _MOST_NAMED)
        yield from self._each(missing, self._missing_undo, "step", "got no undo either")

    def _stories(self) -> Iterator[Remark]:
        """The latest retries, losses and waits for a key, of the first task and of the last."""
        tasks = {subject.task.id: subject.task for subject in (self._subjects[0], self._subjects[-1])}
        for task_id, found in spans.load(self._runtime, tasks.values(), self._reader.now).items():
            # The sentence itself tells of what is still going on.
            told = [span for span in (found if tasks[task_id].state.is_final else found[:-1]) if span.is_notable]
            remark = [Clause("It") if task_id == self._subjects[0].task.id else Clause("Before that, ", task_id)]
            for index, span in enumerate(told[-_MOST_NAMED:]):
                remark.append(Clause(f"{'; then' if index else ''} {cut(phrases.told(span), 300)}", span.holder_id))
            if len(told) > _MOST_NAMED:
                remark.append(Clause(f" (`vega events` has the {len(told) - _MOST_NAMED:,} before)"))
            if told:
                yield remark

    def _resumed(self, subject: Subject) -> Iterator[Remark]:
        resumed: Subject | None = subject
        while resumed is not None and resumed.task.resumed_as is None:
            resumed = self._reader.subject(resumed.task.parent_id or "")
        if resumed is not None and (later := self._reader.subject(resumed.task.resumed_as or "")):
            who = Clause("It") if resumed is subject else Clause("Its ancestor ", resumed.task.id)
            yield [who, Clause(" was resumed as ", later.task.id), self._which(later)]

    def _failed_compensations(self, top: Subject) -> Iterator[Remark]:
        has_stopped = top.row.has_children and (top.task.state.is_final or top.has_failed)
        for step in causes.failed_compensations(self._database, top.task.id, _MOST_NAMED) if has_stopped else ():
            run = self._reader.subject(step.id)
            while run is not None and (later := self._reader.subject(run.task.resumed_as or "")):
                run = later
            if run is not None and run.task.state is not State.SUCCESS:
                is_own = step.parent_id == top.task.id
                whose = Clause("Its compensation") if is_own else Clause("The compensation of ", step.parent_id)
                yield [whose, *self._to_make_good(step.id, run.task.id)]

    def _undecided(self, promise: Subject) -> Iterator[Remark]:
        if promise is self._subjects[0]:
            waiters = causes.first_waiters(self._database, promise.task.id, _MOST_NAMED)
            remark = [Clause(", " if index else "It is awaited by ", row.id) for index, row in enumerate(waiters)]
            if waiters and (others := waiters[0].of - len(waiters)):
                remark.append(Clause(f" and {phrases.counted(others, 'other')}"))
            yield remark or [Clause("Nothing waits for it")]
        if (name := promise.task.label) is not None:
            yield [
                Clause(f"`vega resolve {_argument(name)} [JSON]` or `vega reject {_argument(name)} MESSAGE` decides it")
            ]

    def _undoing(self, workflow: Subject) -> Remark:
        whose = [Clause("Its undos")] if workflow is self._subjects[0] else [Clause("The undos of ", workflow.task.id)]
        wait = causes.awaited(self._database, workflow.task.id).get(WaitKind.STOP)
        target = None if wait is None else self._reader.subject(wait.target_id)
        if wait is None or target is None:
            return [*whose, Clause(" have not all ended")]
        several = f"{wait.targets:,} tasks, among them " if wait.targets > 1 else ""
        return [*whose, Clause(f" wait for the end of {several}", target.task.id), self._which(target)]

    def _failed_undo(self, call: Found) -> Remark:
        return [Clause("The undo of "), *self._call(call), *self._to_make_good(call.undo_id, call.run_id)]

    def _to_make_good(self, undo_id: str, run_id: str) -> Remark:
        """The rest of a remark on an undo or a compensation that has failed. `run_id` is its latest run."""
        remark = [Clause(" is ", undo_id)]
        if run_id != undo_id:
            remark.append(Clause(", resumed as ", run_id))
        run = self._reader.subject(run_id)
        if run is None:
            return remark
        remark.append(self._which(run))
        if run.task.state.is_final:
            remark.append(Clause(f"; resume it with {self._command('resume', run_id)}"))
        return remark

    def _missing_undo(self, call: Found) -> Remark:
        is_cut_short = call.answer == Answer.NONE
        what = "was cut short" if is_cut_short else "gave a value that could not be stored"
        return [Clause("No undo runs for "), *self._call(call), Clause(f", which {what}: check what it did")]

    def _each(self, calls: list[Found], word: Callable[[Found], Remark], noun: str, did: str) -> Iterator[Remark]:
        """A remark for each call, and one for each workflow that has more such calls than were read."""
        for _, grouped in groupby(calls, lambda call: call.task_id):
            named = list(grouped)
            yield from map(word, named)
            if more := named[0].of - len(named):
                yield [Clause(f"{phrases.counted(more, f'more {noun}')} {did}")]

    def _call(self, call: Found) -> Remark:
        named = Clause(phrases.call(CallName.of(call)))
        return [named] if call.task_id == self._subjects[0].task.id else [named, Clause(" in ", call.task_id)]

    def _which(self, subject: Subject) -> Clause:
        clause = self._reader.clause(subject, for_key=False)
        return replace(clause, words=f", which {clause.words}")

    def _command(self, action: str, task_id: str) -> str:
        return f"`vega {action} {_argument(lookup.short_ids(self._runtime, [task_id])[task_id])}`"


def _argument(text: str) -> str:
    """The text as a shell and the program both take it for one argument."""
    return ("-- " if text.startswith("-") else "") + shlex.quote(text)
