"""The penalty's sharding rule for DTensor. It is imported only once DTensor itself has been."""

from typing import Any

from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from lite_ext.ops.operators import penalty_operator

type Placements = list[Placement | None]


@register_sharding(penalty_operator)  # type: ignore[untyped-decorator]
def _list_placements(z: Any, *arguments: Any) -> list[tuple[Placements, Placements]]:
    """Members are independent. DTensor redistributes inputs sharded over rows or columns."""
    _, bandwidths, _, _, gradients, mask = arguments
    choices: list[tuple[Placements, Placements]] = []
    for placement in [Replicate(), *map(Shard, range(z.ndim - 2))]:
        of_gradients = placement if gradients else Replicate()
        of_bandwidths, of_mask = (None if x is None else placement for x in (bandwidths, mask))
        inputs = [placement, placement, of_bandwidths, None, None, None, of_mask]
        choices.append(([placement, *[of_gradients] * 3], inputs))
    return choices
