"""The penalty's input validation, back-end selection, threading and memory use."""

import math
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lite_ext import laplacian_penalty, reference
from lite_ext.ops import backends, blockwise
from tests.ops.test_penalty import assert_matches_reference, draw_normal, evaluate_with_gradients

Z, H = draw_normal(6, 3), draw_normal(6, 2, seed=1)
MASK = torch.tensor([True, False, True, True, False, True])


def test_reference_equals_laplacian_quadratic_form():
    d = (Z[:, None] - Z).norm(dim=-1)
    adjacency = torch.exp(-(d**2) / (2 * (0.5 * d.sum() / 30) ** 2))
    laplacian = adjacency.sum(1).diag() - adjacency
    torch.testing.assert_close(
        reference.laplacian_penalty(Z, H, 0.5), (H.T @ laplacian @ H).trace() / 36
    )


def test_reference_excludes_masked_rows():
    torch.testing.assert_close(
        reference.laplacian_penalty(Z, H, 0.5, mask=MASK),
        reference.laplacian_penalty(Z[MASK], H[MASK], 0.5),
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"z": Z.numpy()}, TypeError, "torch.Tensor"),
        ({"z": Z.long()}, TypeError, "floating point"),
        ({"z": Z.float()}, TypeError, "one dtype"),
        ({"z": Z.to_sparse()}, TypeError, "dense"),
        ({"z": Z[:5]}, ValueError, "shapes"),
        ({"z": Z[0], "h": H[0]}, ValueError, "shapes"),
        ({"z": Z[:0], "h": H[:0]}, ValueError, "b >= 1"),
        ({"z": Z.to("meta")}, ValueError, "one device"),
        ({"scale": 0}, ValueError, "positive"),
        ({"scale": math.nan}, ValueError, "positive"),
        ({"sigma": -1.0}, ValueError, "sigma must be positive"),
        ({"scale": "1"}, TypeError, "number"),
        ({"scale": torch.ones(2)}, ValueError, "broadcast"),
        ({"mask": MASK.numpy()}, TypeError, "mask must be a torch.Tensor"),
        ({"mask": MASK.float()}, TypeError, "torch.bool"),
        ({"mask": MASK[:5]}, ValueError, "mask has shape"),
        ({"mask": MASK[None]}, ValueError, "mask has shape"),
        ({"mask": MASK.to("meta")}, ValueError, "mask must be on cpu"),
    ],
)
def test_penalty_rejects_invalid_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        laplacian_penalty(**{"z": Z, "h": H, **arguments})


def test_select_kernel_falls_back_to_blockwise_and_warns_once():
    with pytest.warns(UserWarning, match="no kernel for xla") as warned:
        kernels = {backends.select_kernel(torch.device("xla")) for _ in range(2)}
    assert len(warned) == 1
    assert kernels == {blockwise.compute_penalty}


class OperatorRecorder(TorchDispatchMode):
    """Records the operators that run, and the size of their largest result."""

    def __init__(self):
        super().__init__()
        self.operators, self.max_numel = set(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **(keywords or {}))
        self.operators.add(operator.overloadpacket.__name__)
        self.max_numel = max(self.max_numel, result.numel())
        return result


def test_blockwise_has_bounded_memory_and_no_sync():
    z, h = torch.empty(5000, 8, device="meta"), torch.empty(5000, 2, device="meta")
    with OperatorRecorder() as recorder:  # Reading a meta tensor's values would raise.
        blockwise.compute_penalty(z, h, 0.5, True, True)
    assert z.numel() < recorder.max_numel <= blockwise.MAX_BLOCK_ELEMENTS < len(z) ** 2
    assert "lift_fresh" not in recorder.operators  # A tensor made on the host, to be copied over.


def test_reference_jacobian_matches_finite_differences_for_members():
    z, h, step = (
        draw_normal(3, 6, 4),
        draw_normal(3, 6, 2, seed=1),
        1e-6 * draw_normal(3, 6, 4, seed=2),
    )
    after, before = (reference.laplacian_penalty(z + sign * step, h) for sign in (1, -1))
    jacobian = torch.func.jacrev(reference.laplacian_penalty)(z, h)
    torch.testing.assert_close(
        (jacobian * step).sum((1, 2, 3)), (after - before) / 2, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("shape", [(900,), (1500,), (5, 150)])
def test_penalty_is_bitwise_equal_for_any_thread_count(set_threads, shape):
    z, h, results = draw_normal(*shape, 9).float(), draw_normal(*shape, 2, seed=1).float(), []
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        results.append(evaluate_with_gradients(laplacian_penalty, z, h))
    assert all(all(map(torch.equal, results[0], result)) for result in results)


def test_penalty_matches_reference_beyond_cache_size():
    assert_matches_reference(
        draw_normal(2200, 3), draw_normal(2200, 1, seed=1), "cpu", torch.float64, scale=0.3
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
def test_penalty_memory_is_linear_in_row_count():
    program = """
import resource, torch
from lite_ext import laplacian_penalty
z, h = torch.randn(20_000, 32, requires_grad=True), torch.randn(20_000, 2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
laplacian_penalty(z, h).backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 100_000  # kB
