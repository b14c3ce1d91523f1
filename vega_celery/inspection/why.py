"""One sentence for what a task waits for or what ended it, followed to the first cause. Then any remarks."""

from dataclasses import dataclass

from vega_celery.inspection import lookup
from vega_celery.inspection.clauses import Reader
from vega_celery.inspection.remarks import Remarks
from vega_celery.inspection.subjects import Clause, Subject
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.runtime.core import Runtime

_LONGEST_TRAIL = 150
# How many clauses a long trail keeps at each end. The last of those at the start counts the tasks left out.
_KEPT_AT_START = 3
_KEPT_AT_END = 2

_Trail = list[tuple[Subject, Clause]]


@dataclass(frozen=True)
class Mention:
    """A task's name in the sentence, with its id so that the dashboard can link to the task."""

    id: str
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Explanation:
    parts: list[str | Mention]
    chain: list[str]
    """The ids from the task to its first cause."""

    def __str__(self) -> str:
        return "".join(map(str, self.parts))


def explain(runtime: Runtime, task_id: str) -> Explanation:
    reader = Reader(runtime)
    subject = reader.subject(task_id)
    if subject is None:
        raise UnknownTask(task_id)
    trail: _Trail = []
    chain = [task_id]
    for_key = False
    while subject is not None:
        clause = reader.clause(subject, for_key)
        trail.append((subject, clause))
        if clause.about is None or not clause.leads_on or clause.about in chain or len(trail) == _LONGEST_TRAIL:
            break
        chain.append(clause.about)
        subject = reader.subject(clause.about)
        for_key = clause.for_key

    trail = _shortened(trail)
    clauses = [clause for _, clause in trail]
    remarks = list(Remarks(runtime, reader, [explained for explained, _ in trail]))
    ids = [task_id, *(clause.about for said in (clauses, *remarks) for clause in said if clause.about is not None)]
    short_ids = lookup.short_ids(runtime, ids)

    def mention(mentioned_id: str) -> Mention:
        mentioned = reader.subject(mentioned_id)
        title = "task" if mentioned is None else mentioned.title
        return Mention(mentioned_id, f"{title} ({short_ids[mentioned_id]})")

    def worded(clause: Clause) -> list[str | Mention]:
        return [clause.words] if clause.about is None else [clause.words, mention(clause.about), clause.after]

    parts: list[str | Mention] = [mention(task_id)]
    for index, clause in enumerate(clauses):
        parts += [", which " if index else " ", *worded(clause)]
    last = clauses[-1]
    if subject is None:
        parts.append(", which has been pruned")
    elif last.about is not None and last.leads_on and last.about not in chain:
        parts.append(", where the trail goes on")
    first_subject, _ = trail[0]
    if note := first_subject.compensation_note:
        parts += [note, "."]
    elif not str(parts[-1]).endswith("."):
        parts.append(".")
    for remark in remarks:
        parts += [" ", *(part for clause in remark for part in worded(clause)), "."]
    return Explanation([part for part in parts if part], chain)


def _shortened(trail: _Trail) -> _Trail:
    """Replaces the middle of a long trail with one clause that counts the tasks left out."""
    skipped = len(trail) - _KEPT_AT_START - _KEPT_AT_END
    if skipped <= 1:
        return trail
    before_gap, _ = trail[_KEPT_AT_START - 1]
    after_gap, _ = trail[-_KEPT_AT_END]
    summary = Clause(f"leads through {skipped:,} more tasks to ", after_gap.task.id)
    return [*trail[: _KEPT_AT_START - 1], (before_gap, summary), *trail[-_KEPT_AT_END:]]
