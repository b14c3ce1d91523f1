"""The machine's moves, each drawn by its weight.

Hypothesis turns a random share of a machine's rules off for each example, and with this many most examples would never
run a task. So the machine has one rule, which draws a move.
"""

from hypothesis import strategies as st


def move(weight=1, when=lambda machine: True, **arguments):
    """`arguments` are strategies."""

    def mark(method):
        method.move = (weight, when, st.fixed_dictionaries(arguments))
        return method

    return mark


def make_one(machine, data):
    moves = {name: it.move for kind in type(machine).__mro__ for name, it in vars(kind).items() if hasattr(it, "move")}
    possible = [name for name, (weight, when, _) in moves.items() if when(machine) for _ in range(weight)]
    name = data.draw(st.sampled_from(possible))
    getattr(machine, name)(**data.draw(moves[name][2]))
