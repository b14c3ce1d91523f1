"""When a join fires or fails, from its counts alone."""

from enum import Enum, auto

from vega_celery.lifecycle.drafts import Plan


class Decision(Enum):
    FIRE = auto()
    FAIL = auto()


def decide(plan: Plan, succeeded: int, failed: int, pending: int, is_open: bool) -> Decision | None:
    """None while the join must go on waiting."""
    complete = pending == 0 and not is_open
    if plan.need is not None:
        if succeeded >= plan.need:
            return Decision.FIRE
        hopeless = not is_open and succeeded + pending < plan.need
    else:
        hopeless = plan.tolerate is not None and failed > plan.tolerate
        if complete and not hopeless:
            return Decision.FIRE
    return Decision.FAIL if hopeless and (complete or plan.cancel_rest) else None


def at_deadline(plan: Plan, succeeded: int, total: int, is_open: bool) -> Decision:
    """Unfinished branches count as failed. While the join's block is open, any number more may be missing."""
    if is_open and plan.tolerate is not None:
        return Decision.FAIL
    return decide(plan, succeeded, total - succeeded, 0, False) or Decision.FAIL


def slack(plan: Plan, succeeded: int, pending: int, is_open: bool) -> int:
    """How many more successes can be counted with no other effect."""
    if plan.max_parallel is not None:
        return 0
    until_complete = pending if is_open else pending - 1
    if plan.need is None:
        return max(0, until_complete)
    until_enough = plan.need - succeeded - 1
    return max(0, min(until_complete, until_enough))
