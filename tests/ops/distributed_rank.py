"""One of two ranks that check the penalty on distributed tensors: `STORE_PATH RANK`."""

import sys

import torch
from torch import distributed
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from lite_ext import laplacian_penalty, reference


def check_placement(mesh, placement, penalty=laplacian_penalty, *, member_count=3, masked=False):
    z, h = (torch.randn(member_count, 8, n, dtype=torch.float64).requires_grad_() for n in (4, 2))
    local = {"z": z, "h": h}
    if masked:
        local |= {"scale": 0.5 + torch.rand(member_count).double(), "mask": z[..., 0] > -1}
    expected = reference.laplacian_penalty(**local)
    inputs = {
        name: distribute_tensor(x, mesh, [placement if x.ndim > 1 else Replicate()])
        for name, x in local.items()
    }
    with torch.no_grad():
        torch.testing.assert_close(penalty(**inputs).full_tensor(), expected)
    value = penalty(**inputs)
    if placement == Shard(0) and member_count > 1:
        assert value.placements == (placement,)
    gradients = torch.autograd.grad(value.sum(), (inputs["z"], inputs["h"]))
    torch.testing.assert_close(
        [x.full_tensor() for x in (value, *gradients)],
        [expected, *torch.autograd.grad(expected.sum(), (z, h))],
    )


def check_pending_collective(mesh):
    z, h = torch.randn(8, 4), torch.randn(8, 2)
    pending = all_reduce(h, "sum", mesh)
    assert isinstance(pending, AsyncCollectiveTensor)
    torch.testing.assert_close(laplacian_penalty(z, pending), reference.laplacian_penalty(z, 2 * h))


def main(store_path, rank):
    distributed.init_process_group("gloo", f"file://{store_path}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    # First, so that the compiler has to register the sharding rule.
    compiled = torch.compile(laplacian_penalty, fullgraph=True, backend="aot_eager")
    check_placement(mesh, Shard(0), compiled, member_count=4)
    for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
        check_placement(mesh, placement)
    check_placement(mesh, Shard(0), masked=True)
    check_placement(mesh, Shard(0), member_count=1)  # The second rank has no member.
    check_pending_collective(mesh)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
