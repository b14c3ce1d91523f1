"""One sentence for what a task waits for or what ended it, followed to the first cause."""

from dataclasses import dataclass

from vega_celery.inspection import lookup
from vega_celery.inspection.clauses import Clause, Reader, Subject
from vega_celery.lifecycle.errors import UnknownTask
from vega_celery.runtime.core import Runtime

_FURTHEST = 150
_FIRST, _LAST = 3, 2


@dataclass(frozen=True)
class Mention:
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
    told: list[tuple[Subject, Clause]] = []
    chain, for_key = [task_id], False
    while subject is not None:
        clause = reader.clause(subject, for_key)
        told.append((subject, clause))
        if clause.about is None or not clause.leads_on or clause.about in chain or len(told) == _FURTHEST:
            break
        chain.append(clause.about)
        subject, for_key = reader.subject(clause.about), clause.for_key

    skipped = len(told) - _FIRST - _LAST
    if skipped > 1:
        told[_FIRST - 1 : -_LAST] = [
            (
                told[_FIRST - 1][0],
                Clause(f"leads through {skipped:,} more tasks to ", told[-_LAST][0].task.id),
            )
        ]
    ids = [task_id, *(clause.about for _, clause in told if clause.about is not None)]
    short = lookup.short_ids(runtime, ids)

    def mention(mentioned: str) -> Mention:
        found = reader.subject(mentioned)
        return Mention(mentioned, f"{'task' if found is None else found.title} ({short[mentioned]})")

    parts: list[str | Mention] = [mention(task_id)]
    for at, (_, clause) in enumerate(told):
        parts += [", which " if at else " ", clause.words]
        if clause.about is not None:
            parts += [mention(clause.about), clause.after]
    last = told[-1][1]
    if subject is None:
        parts.append(", which has been pruned")
    elif last.about is not None and last.leads_on and last.about not in chain:
        parts.append(", where the trail goes on")
    parts += [told[0][0].aside, "" if str(parts[-1]).endswith(".") and not told[0][0].aside else "."]
    return Explanation([part for part in parts if part], chain)
