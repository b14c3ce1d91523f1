"""Words for what a dry run has found, and for what a resume or a cancel of many tasks has done.

Users' text in them is not escaped.
"""

from collections import Counter
from collections.abc import Iterator

from vega_celery.calls.bulk import Cancels, Resumes, Skip, Sweep, Tally
from vega_celery.inspection.phrases import counted
from vega_celery.inspection.subjects import cut
from vega_celery.settle import previews

_MOST_NAMES = 8
_SKIPPED = {
    Skip.LIVE_WORKFLOW: "under a live workflow, which deals with its own failures",
    Skip.CANCELLED: "cancelled, and taken only if the filter asks for the state cancelled",
    Skip.NOT_NEEDED: "not needed, since a race or a workflow has gone on without it",
    Skip.REFUSED: "refused",
    Skip.CLEAN_UP: "part of a compensation, an undo or clean-up, which only its id cancels",
}


def amount(count: int, noun: str, is_whole: bool) -> str:
    return ("" if is_whole else "at least ") + counted(count, noun)


def of_cancel(found: previews.Cancel) -> Iterator[str]:
    """A sentence for each kind of effect."""
    if found.cancelled:
        yield f"{_names(Counter(found.cancelled.values()))} will be cancelled."
    if found.running:
        yield f"{len(found.running):,} running: each stops when it next checks its signal. Nothing is killed."
    if found.failed:
        yield f"{_names(Counter(found.failed.values()))} will fail."
    if found.compensations:
        yield f"{_names(Counter(found.compensations.values()))} will start, to compensate or undo."
    if found.running:
        yield "A task that succeeds before it stops is also compensated or undone, if its join or workflow does that."


def of_resume(found: previews.Resume) -> Iterator[str]:
    if found.again:
        yield f"{_names(found.again)} will run again."
    if found.continues:
        yield "Any links, and the rest of a chain, will follow."
    if found.reused:
        yield f"{_names(found.reused)} succeeded, and will be reused."
    if found.warning:
        yield f"Beware: {found.warning}."


def of_sweep(sweep: Sweep) -> Iterator[str]:
    """What a dry run over many tasks has found, beside how many it would take."""
    effects = []
    if isinstance(sweep, Resumes):
        effects = list(of_resume(sweep.effects))
    elif isinstance(sweep, Cancels):
        effects = list(of_cancel(sweep.effects))
    if effects:
        is_whole = sweep.tried == sweep.tally.done and sweep.position is None
        yield from effects if is_whole else [f"A dry run of the first {sweep.tried:,} found:", *effects]
    if sweep.tally.alone:
        yield f"{sweep.tally.alone:,} will run alone: each is part of a run that will not hear of it."
    yield from skipped(sweep.tally)


def skipped(tally: Tally) -> Iterator[str]:
    for skip in Skip:
        if count := tally.skipped[skip]:
            yield f"Skipped {count:,}: {_SKIPPED[skip]}."
    yield from (f"Refused: {refusal}." for refusal in tally.refusals)


def _names(counts: Counter[str]) -> str:
    named = [cut(name) + (f" ({count:,})" if count > 1 else "") for name, count in counts.most_common(_MOST_NAMES)]
    if more := counts.total() - sum(count for _, count in counts.most_common(_MOST_NAMES)):
        named.append(counted(more, "other"))
    return " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
