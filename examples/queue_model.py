"""A first-in, first-out queue, as a model for `ninelives check --model`."""

from ninelives import Model


def step(items, op):
    if op.name == "enqueue":
        return True, (*items, op.input)
    head = items[0] if items else None
    return not op.known or op.output == head, items[1:]


queue = Model(step, initial=())
