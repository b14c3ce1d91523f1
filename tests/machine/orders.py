"""Which answers depend on the order of a step's consequences.

Consequences that are deferred are drawn tree by tree. So a task that hears of one failure while another cancels it
may end either way, as it may when the two come at once from two workers.
"""

import copy
import random
from functools import partial

_TRIES = 200


def left_to_chance(unsettled):
    """The ids of the nodes that do not end up the same in every order. `unsettled` is a model before `settle`."""
    chance, answers = random.Random(0), {}
    for _ in range(_TRIES):
        model = copy.deepcopy(unsettled)
        model.calling = []
        while _apply_any_rule(model, chance):
            pass
        for node in model.nodes:
            answers.setdefault(node.id, []).append((node.state, node.reason, repr(node.value)))
    return {node_id for node_id, seen in answers.items() if seen.count(seen[0]) < _TRIES}


def _apply_any_rule(model, chance):
    def reach(node):
        model.coming.remove(node)
        model.cancel(node, "parent")
        return True

    def admit(root):
        """A tree's branches start in their order."""
        return any(model.admit(it) for it in model.nodes if it is root or it.is_below(root))

    tries = [partial(rule, it) for rule in (model.free_key, model.hear, model.compensate) for it in model.nodes]
    tries += [partial(admit, it) for it in model.nodes if it.parent is None]
    tries += [partial(model.get_key, it) for it in model.line] + [partial(reach, it) for it in model.coming]
    chance.shuffle(tries)
    return any(one() for one in tries)
