"""Weight initialisation and weight views, shared by the networks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lite_ext.nn.dense import DenseStack

type Weights = NDArray[np.float32]  # (members, size)

_GRID_SIZE = 2**24  # of a uniform float32


def draw_initial_weights(
    stacks: Sequence[DenseStack],
    member_count: int,
    rng: np.random.RandomState,
    *,
    equal_copies: bool = False,
    gain: float | None = None,
) -> Weights:
    """Draw like `torch.nn.Linear`. `equal_copies` repeats the first copy.

    With `gain`, the biases are 0 and the weights have a standard deviation of gain / sqrt(fan-in).
    """
    parts = [np.empty((member_count, stack.size), np.float32) for stack in stacks]
    for stack, part in zip(stacks, parts, strict=True):
        for layer in stack.split_layers(part):
            uniform = 2 * rng.randint(_GRID_SIZE, size=layer.shape) / _GRID_SIZE - 1
            layer[:] = uniform * (layer.shape[2] - 1) ** -0.5
            if gain is not None:
                layer *= gain * 3**0.5  # The standard deviation of U(-a, a) is a / sqrt(3).
                layer[:, :, -1] = 0
            if equal_copies:
                layer[:, 1:] = layer[:, :1]
    return np.hstack(parts)


def get_input_weights(stack: DenseStack, weights: Weights) -> Weights:
    """The first layer (members, inputs, width), for weights that start with `stack`."""
    inputs, width = stack.widths[:2]
    return weights[:, : inputs * width].reshape(-1, inputs, width)
