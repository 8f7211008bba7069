"""The registered operator: tensor subclasses, tracers and exported graphs."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import lite_ext
from lite_ext import laplacian_penalty, reference
from lite_ext.ops.operators import penalty_operator
from tests.ops.test_penalty import draw_normal, evaluate_with_gradients

Z, H = draw_normal(2, 6, 3), draw_normal(2, 6, 2, seed=1)
MASK = draw_normal(2, 6, seed=2) > -0.5
EXPECTED = evaluate_with_gradients(reference.laplacian_penalty, Z, H)


class PenaltyModule(torch.nn.Module):
    def forward(self, z, h):
        return laplacian_penalty(z, h)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("gradients", [0, 1])
def test_opcheck_passes(device, requires_grad, gradients):
    inputs = Z.mT.contiguous().mT, H, torch.tensor([0.5, 0.7]).double()
    z, h, scales = (x.to(device, copy=True).requires_grad_(requires_grad) for x in inputs)
    optional = (scales, MASK.to(device)) if gradients == requires_grad else (None, None)
    arguments = z, h, optional[0], 0.5, True, gradients, optional[1]
    assert set(torch.library.opcheck(penalty_operator, arguments).values()) == {"SUCCESS"}


TRACERS = {
    "make_fx": lambda *inputs: make_fx(PenaltyModule())(*inputs),
    "make_fx fake": lambda *inputs: make_fx(PenaltyModule(), tracing_mode="fake")(*inputs),
    "make_fx pre_dispatch": lambda *inputs: make_fx(PenaltyModule(), pre_dispatch=True)(*inputs),
    "export": lambda *inputs: torch.export.export(PenaltyModule(), inputs).module(),
    "strict export": lambda *inputs: torch.export.export(
        PenaltyModule(), inputs, strict=True
    ).module(),
}


@pytest.mark.parametrize("name", TRACERS)
def test_graph_traced_without_gradients_is_differentiable(name):
    traced = TRACERS[name](Z.sin(), H.sin())
    torch.testing.assert_close(evaluate_with_gradients(traced, Z, H), EXPECTED)
    expected = torch.autograd.functional.jacobian(reference.laplacian_penalty, (Z, H))
    torch.testing.assert_close(func.jacfwd(traced, (0, 1))(Z, H), expected)


def test_fake_tensor_outside_its_mode_gives_a_fake_result():
    z, h = map(FakeTensorMode().from_tensor, (Z.clone().requires_grad_(), H))
    value = laplacian_penalty(z, h)
    (dz,) = torch.autograd.grad(value.sum(), z)
    assert isinstance(value, FakeTensor)
    assert (value.shape, dz.shape) == ((2,), Z.shape)


def test_meta_tensors_give_a_meta_result():
    value = laplacian_penalty(Z.to("meta"), H.to("meta"))
    assert (value.device.type, value.shape) == ("meta", (2,))


@pytest.mark.parametrize("name", ["z", "h", "scale", "mask"])
def test_penalty_accepts_wrapper_subclass_in_any_argument(name):
    inputs = {"z": Z, "h": H, "scale": torch.tensor([0.5, 0.7]).double(), "mask": MASK}
    other = inputs[name].flip(-1)
    actual = laplacian_penalty(**inputs | {name: TwoTensor(inputs[name], other)})
    torch.testing.assert_close(actual.a, reference.laplacian_penalty(**inputs))
    torch.testing.assert_close(actual.b, reference.laplacian_penalty(**inputs | {name: other}))


def test_torch_function_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    value = laplacian_penalty(Z.as_subclass(Tagged), H)
    assert type(value) is Tagged
    torch.testing.assert_close(value.as_subclass(torch.Tensor), EXPECTED[0])


def test_penalty_accepts_zero_tensors_and_negative_views():
    zeros = torch._efficientzerotensor(Z.shape, dtype=Z.dtype)
    torch.testing.assert_close(laplacian_penalty(zeros, H), reference.laplacian_penalty(0 * Z, H))
    negated = torch._neg_view(-Z)
    torch.testing.assert_close(evaluate_with_gradients(laplacian_penalty, negated, H), EXPECTED)


@pytest.mark.parametrize(
    "context", [torch.enable_grad, functools.partial(torch.device, "cpu")], ids=["eager", "mode"]
)
def test_result_can_be_modified_in_place(context):
    with context():
        actual = evaluate_with_gradients(lambda z, h: laplacian_penalty(z, h).mul_(2), Z, H)
    torch.testing.assert_close(actual, [2 * x for x in EXPECTED])


def test_penalty_accepts_dtensors_on_two_processes(tmp_path):
    command = [sys.executable, Path(__file__).with_name("distributed_rank.py"), tmp_path / "store"]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_private_torch_names_are_in_one_module():
    private_name = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]")
    sources = Path(lite_ext.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if private_name.search(path.read_text())]
    assert users == ["torch_internals.py"]
