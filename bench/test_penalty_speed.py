"""Benchmarks of the penalty against PyTorch: `pytest bench/test_penalty_speed.py`.

To restrict both to AVX2, set ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2.
"""

from dataclasses import dataclass

import pytest
import torch

from bench.peers import PRODUCT_SIZE, SIZES, compute_eager_penalty
from lite_ext import laplacian_penalty
from lite_ext.ops import native

pytestmark = pytest.mark.benchmark(max_time=0.4, min_rounds=3)


@pytest.fixture(autouse=True)
def same_instruction_set(monkeypatch):
    name = torch.backends.cpu.get_cpu_capability().lower()
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS.get(name, native.kernels))


@dataclass(frozen=True)
class BenchmarkCase:
    b: int = 1000
    r: int = 64
    m: int = 2
    batch_shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    backward: bool = True

    def make_inputs(self):
        torch.manual_seed(0)
        z, h = (
            torch.randn(*self.batch_shape, self.b, n, dtype=self.dtype) for n in (self.r, self.m)
        )
        return [x.requires_grad_(self.backward) for x in (z / z.norm(dim=-1, keepdim=True), h)]


OTHER_SIZES = [(110, 23), (530, 141), (1290, 157), (4300, 30), (7900, 67)]
CASES = {f"b={b} r={r}": BenchmarkCase(b, r) for b, r in [*SIZES, *OTHER_SIZES]} | {
    "b=257 r=33": BenchmarkCase(257, 33),
    "b=2500 r=7": BenchmarkCase(2500, 7),
    "16 members b=100 r=25": BenchmarkCase(100, 25, batch_shape=(16,)),
    "m=8": BenchmarkCase(m=8),
    "float64": BenchmarkCase(dtype=torch.float64),
    "forward only": BenchmarkCase(backward=False),
    "scale 0.05": BenchmarkCase(scale=0.05),
}


@pytest.mark.parametrize("method", ["lite_ext", "eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_penalty_speed(timed, name, method):
    case, function = (
        CASES[name],
        laplacian_penalty if method == "lite_ext" else compute_eager_penalty,
    )
    if method == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    z, h = case.make_inputs()
    upstream = torch.ones(case.batch_shape, dtype=case.dtype)

    def run_step():
        value = function(z, h, case.scale)
        return torch.autograd.grad(value, (z, h), upstream)[0] if case.backward else value

    assert timed(name, run_step).isfinite().all()


def test_matrix_product_speed(timed):
    """The machine's rate, of which `bench.chart` gives each size's share."""
    a, out = torch.randn(2, PRODUCT_SIZE, PRODUCT_SIZE)
    timed("matrix product", lambda: torch.mm(a, a, out=out))


def test_sinkhorn_speed(timed):
    """The paper's comparison: POT's entropic distance between the two halves of the batch."""
    ot = pytest.importorskip("ot")
    z, _ = BenchmarkCase(1350, 150).make_inputs()
    mass = torch.full((675,), 1 / 675)

    def run_step():
        return torch.autograd.grad(ot.sinkhorn2(mass, mass, ot.dist(*z.chunk(2)), 0.1), z)[0]

    assert timed("b=1350 r=150", run_step).isfinite().all()
