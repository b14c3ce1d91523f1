"""A task pays only for what its own body did, and for the loss of its own worker."""

from itertools import pairwise

from tests.chaos.faults import INTERRUPTIONS, LOSSES


def reruns(record):
    """A stall, an outage and a warm shutdown are no reason to run a body again."""
    for task_id, runs in record.runs.items():
        for run, again in pairwise(runs):
            claimed = min((it.at for it in record.events[task_id] if it.attempt == run["attempt"]), default=run["at"])
            is_meant = run.get("raised") == "Retry" or record.had_backup(task_id)
            if not is_meant and not record.was_hit(INTERRUPTIONS, run["worker"], claimed, again["at"]):
                yield f"{task_id} ran again after attempt {run['attempt']}, for no reason{record.story(task_id)}"


def recoveries(record):
    """Each is for a claim that was lost with its process. No deploy is such a loss."""
    for row in record.rows.values():
        if row.recoveries and not record.had_backup(row.id):
            moves = [it for it in record.events[row.id] if it.what in ("running", "queued")]
            lost = sum(
                _was_lost(record, claim, back)
                for claim, back in pairwise(moves)
                if claim.what == "running" and back.reason not in ("retry", "unstarted")
            )
            if row.recoveries > lost:
                yield f"{row.id} was charged {row.recoveries}, and lost its process {lost} times{record.story(row.id)}"


def _was_lost(record, claim, back):
    """Only a body that began tells which worker had the claim."""
    run = record.run_of(claim.task_id, claim.attempt)
    return record.was_hit(LOSSES, run and run["worker"], claim.at, back.at)


def time_limits(record):
    """No body comes near its limit, unless its worker is frozen or the machine starves it."""
    for row in record.timed_out:
        run = record.run_of(row.id, row.attempt)
        took = run.get("ended", row.finished_at) - run["at"] if run else 0
        was_frozen = row.started_at and record.was_hit(["freeze"], row.worker, row.started_at, row.finished_at)
        if took < record.lease / 4 and not was_frozen:
            yield f"{row.id} ran out of time on {row.worker}, and its body had {took:.3f} s{record.story(row.id)}"
