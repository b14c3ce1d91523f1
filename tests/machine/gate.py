"""Flow control's promises, judged from the tasks' rows and from the machine's own clock and list of claims.

Which of several tasks goes next is the store's choice. So a model calls a task that is held back `queued`.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from vega_celery.lifecycle.states import TRANSITIONS

COLUMNS = "seq, queue, fair_key, throttle_key, throttle_claims, throttle_period, is_waking, key, key_slot, rides"
PLACES_PER_PROCESS = 3
_MOST_TURNS_AHEAD = 2  # a key may miss one round while its empty lines are cleared


def is_held_back(row):
    return row.state == "parked:coordinator" and (row.key is None or row.key_slot is not None)


def state_of(row):
    return "queued" if is_held_back(row) else row.state


def throttle_of(row):
    return None if row.is_waking else row.throttle_key


def rate_of(row):
    return row.throttle_claims, row.throttle_period


def line_of(row):
    return row.queue, row.fair_key, throttle_of(row)


class Gate:
    def __init__(self):
        self.now, self.paused, self.processes = 0, set(), 0
        self.claims = defaultdict(list)  # by throttle key, their times
        self.unreleased = set()  # queues that have been unpaused, and have had no release since
        self._rows, self._overtaken = {}, defaultdict(Counter)

    def held_back(self):
        """As of the last move."""
        return [row for row in self._rows.values() if is_held_back(row)]

    def allows(self, row):
        return row.queue not in self.paused and (not throttle_of(row) or self._room(row) > 0)

    def judge_claim(self, row, is_granted):
        """Of a message or a backup that nothing but flow control could refuse. `row` is from before the claim."""
        assert not is_granted or row.queue not in self.paused, f"{row.id} began in a paused queue"
        assert not is_granted or self.allows(row), f"{row.id} began though its throttle was used up"
        assert is_granted or not self.allows(row), f"{row.id} was refused for no reason"
        if is_granted and throttle_of(row):
            self.claims[row.throttle_key].append(self.now)

    def judge_move(self, rows):
        rows = {row.id: row for row in rows}
        held = [row for row in rows.values() if is_held_back(row)]
        for row in held:
            has_reason = row.fair_key or throttle_of(row) or row.queue in self.paused | self.unreleased
            assert has_reason, f"{row.id} is held back for no reason"
        for queue in {row.queue for row in rows.values()}:
            assert self._free_places(rows.values(), queue) >= 0, f"{queue} has too many messages with a fair key"
        stayed = [row for row in held if row.id in self._rows and is_held_back(self._rows[row.id])]
        sent = [row for row in rows.values() if self._was_just_sent(row)]
        for row in sent:
            assert row.queue not in self.paused, f"{row.id} was sent to a paused queue"
            older = [it.id for it in stayed if line_of(it) == line_of(row) and it.seq < row.seq]
            assert not (older and any(line_of(row)[1:])), f"{row.id} overtook {older}"
        self._judge_turns(stayed, sent)
        self._rows = rows

    def judge_release(self, rows):
        """Once all is released that can be, each task that stays has a pause, a full queue or a throttle to blame."""
        held = [row for row in rows if is_held_back(row)]
        for row in held:
            is_full = row.fair_key and not self._free_places(rows, row.queue)
            assert row.queue in self.paused or is_full or self._may_be_throttled(row, rows), f"{row.id} is stalled"

    def _room(self, row):
        return row.throttle_claims - sum(at + row.throttle_period >= self.now for at in self.claims[row.throttle_key])

    def _may_be_throttled(self, row, rows):
        """A task with a slower rate holds up the others. Room is kept for messages, and for other queues."""
        same = [it for it in rows if throttle_of(it) and throttle_of(it) == throttle_of(row)]
        kept = sum(it.state == "queued" or (is_held_back(it) and it.queue != row.queue) for it in same)
        here = [it for it in same if is_held_back(it) and it.queue == row.queue]
        out = [it for it in same if it.state == "queued" and any(rate_of(it) != rate_of(own) for own in here)]
        rivals = [
            it
            for it in same
            if is_held_back(it) and any(it.seq < own.seq and rate_of(it) != rate_of(own) for own in here)
        ]
        return any(self._room(it) <= kept for it in here + out) or any(self._room(it) <= 0 for it in rivals)

    def _free_places(self, rows, queue):
        unclaimed = sum(row.state == "queued" and row.queue == queue and row.fair_key is not None for row in rows)
        return max(PLACES_PER_PROCESS * self.processes, 1) - unclaimed

    def _was_just_sent(self, row):
        before = self._rows.get(row.id)
        return row.state == "queued" and (before is None or (before.state, before.epoch) != (row.state, row.epoch))

    def _judge_turns(self, stayed, sent):
        served = Counter((row.queue, row.fair_key) for row in sent if row.fair_key)
        waiting = {(row.queue, row.fair_key) for row in stayed if row.fair_key and not throttle_of(row)} - set(served)
        self._overtaken = {turn: self._overtaken.get(turn, Counter()) + served for turn in waiting}
        for (queue, fair_key), others in self._overtaken.items():
            ahead = max((count for (its_queue, _), count in others.items() if its_queue == queue), default=0)
            assert ahead <= _MOST_TURNS_AHEAD, f"{fair_key} has missed its turns"


def judge_paths(events):
    """Each task's history begins with `idle`, and takes only steps that the lifecycle has."""
    paths = defaultdict(list)
    for task_id, what in events:
        paths[task_id] += [what] * (what in TRANSITIONS)
    for task_id, path in paths.items():
        assert path[0] == "idle", (task_id, path)
        assert all(new in TRANSITIONS[old] for old, new in pairwise(path)), f"{task_id} took the path {path}"
