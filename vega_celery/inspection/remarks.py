"""What `vega why` adds to its sentence: what is left to do about a held run, a pause, a promise, or undos.

A remark is a sentence made of clauses. Users' text in it is not escaped.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from vega_celery.inspection import lookup, phrases
from vega_celery.inspection.clauses import Reader
from vega_celery.inspection.records import CallName
from vega_celery.inspection.subjects import Clause, Subject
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
        if first.is_workflow and first.resumed_as and (later := self._reader.subject(first.resumed_as)):
            yield [Clause("It was resumed as ", later.task.id), self._which(later)]
        if last.task.is_held:
            resume, cancel = (self._command(action, last.task.id) for action in ("resume", "cancel"))
            yield [Clause(f"{resume} replays this same run, and {cancel} ends it and runs its undos")]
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
        remark = [Clause("The undo of "), *self._call(call), Clause(" is ", call.undo_id)]
        if call.run_id != call.undo_id:
            remark.append(Clause(", resumed as ", call.run_id))
        run = self._reader.subject(call.run_id)
        if run is None:
            return remark
        remark.append(self._which(run))
        if run.task.state.is_final:
            remark.append(Clause(f"; resume it with {self._command('resume', call.run_id)}"))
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
