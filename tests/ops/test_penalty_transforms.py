"""Every back end of the penalty under torch.func, forward mode and torch.compile."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from lite_ext import laplacian_penalty, reference
from tests.ops.test_penalty import draw_normal, evaluate_with_gradients, make_padded_batch

ARGNUMS = (0, 1, 2)


def compute_penalty(z, h, scale, mask):
    return laplacian_penalty(z, h, scale, mask=mask)


def sum_penalty(*inputs):
    return compute_penalty(*inputs).sum()


@pytest.fixture
def inputs(device):
    z, h, mask = make_padded_batch(9, [9, 5, 7])
    return tuple(x.to(device) for x in (z, h, torch.tensor([0.5, 0.7, 0.9]).double(), mask))


def compute_reference(z, h, scale, mask):
    """The members' values, and the gradients of their sum."""
    leaves = [x.detach().requires_grad_() for x in (z, h, scale)]
    value = reference.laplacian_penalty(*leaves, mask=mask)
    return value.detach(), torch.autograd.grad(value.sum(), leaves)


def differentiate_vmap(z, h, scale, mask):
    leaves = [x.detach().requires_grad_() for x in (z, h, scale)]
    return torch.autograd.grad(func.vmap(compute_penalty)(*leaves, mask).sum(), leaves)


def compute_jacobian(strategy, z, h, scale, mask):
    return torch.autograd.functional.jacobian(
        lambda *inputs: sum_penalty(*inputs, mask), (z, h, scale), vectorize=True, strategy=strategy
    )


GRADIENTS = {
    "grad": func.grad(sum_penalty, ARGNUMS),
    "jacrev": func.jacrev(sum_penalty, ARGNUMS),
    "jacfwd": func.jacfwd(sum_penalty, ARGNUMS),
    "vmap(grad)": func.vmap(func.grad(compute_penalty, ARGNUMS)),
    "vmap(jacfwd)": func.vmap(func.jacfwd(compute_penalty, ARGNUMS)),
    "grad(vmap)": func.grad(lambda *inputs: func.vmap(compute_penalty)(*inputs).sum(), ARGNUMS),
    "jacfwd(vmap)": func.jacfwd(lambda *inputs: func.vmap(compute_penalty)(*inputs).sum(), ARGNUMS),
    "backward(vmap)": differentiate_vmap,
    "grad(functionalize)": func.grad(func.functionalize(sum_penalty), ARGNUMS),
    "functionalize(grad)": func.functionalize(func.grad(sum_penalty, ARGNUMS)),
    "vectorized forward jacobian": functools.partial(compute_jacobian, "forward-mode"),
    "vectorized reverse jacobian": functools.partial(compute_jacobian, "reverse-mode"),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_transformed_gradients_match_reference(inputs, name):
    torch.testing.assert_close(GRADIENTS[name](*inputs), compute_reference(*inputs)[1])


@pytest.mark.parametrize("grad_mode", [False, True])
def test_vmap_maps_any_axis_of_any_argument(device, grad_mode):
    z, h = draw_normal(9, 2, 4).to(device), draw_normal(9, 2, seed=1).to(device)
    masks = (draw_normal(3, 9, seed=2) > -0.5).to(device)
    over_z = func.vmap(compute_penalty, (1, None, None, None))
    with torch.set_grad_enabled(grad_mode):
        actual = func.vmap(over_z, (None, None, None, 0))(z, h, 0.5, masks)
    z, h = z.movedim(1, 0).expand(3, 2, 9, 4), h.expand(3, 2, 9, 2)
    torch.testing.assert_close(actual, reference.laplacian_penalty(z, h, 0.5, mask=masks[:, None]))


def run_jvp(z, h, scale, mask, tangent):
    return func.jvp(lambda z: compute_penalty(z, h, scale, mask), (z,), (tangent,))


def run_dual_tensors(z, h, scale, mask, tangent):
    with forward_ad.dual_level():
        dual = compute_penalty(forward_ad.make_dual(z, tangent), h, scale, mask)
        return tuple(forward_ad.unpack_dual(dual))


def make_tangent_case(inputs):
    """A tangent of z, NaN in the masked rows, and the value and derivative that it should give."""
    value, (dz, *_) = compute_reference(*inputs)
    tangent = inputs[0].sin()
    return tangent, (value, (dz * tangent).nansum((-2, -1)))


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("forward", [run_jvp, run_dual_tensors])
def test_forward_mode_matches_reference(inputs, forward, grad_mode):
    tangent, expected = make_tangent_case(inputs)
    with torch.set_grad_enabled(grad_mode):
        torch.testing.assert_close(forward(*inputs, tangent), expected)


def wrap_with_create_graph(function):
    return lambda z: torch.autograd.grad(function(z.requires_grad_()), z, create_graph=True)


def compose_forward_over_backward(function):
    def run(z):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(z.requires_grad_(), z.detach().sin())
            return torch.autograd.grad(function(dual), dual)

    return run


SECOND_DERIVATIVES = {
    "create_graph": wrap_with_create_graph,
    "forward over backward": compose_forward_over_backward,
    "backward over grad": lambda f: lambda z: func.grad(f)(z.requires_grad_()).sum().backward(),
    "jacrev(jacrev)": lambda f: func.jacrev(func.jacrev(f)),
    "jacfwd(jacrev)": lambda f: func.jacfwd(func.jacrev(f)),
    "jacrev(jacfwd)": lambda f: func.jacrev(func.jacfwd(f)),
    "jacfwd(jacfwd)": lambda f: func.jacfwd(func.jacfwd(f)),
}


@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_second_derivative_raises(name):
    h = draw_normal(5, 2, seed=1)
    with pytest.raises(RuntimeError, match="no second derivative"):
        SECOND_DERIVATIVES[name](lambda z: laplacian_penalty(z, h))(draw_normal(5, 3))


@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_mixed_second_derivative_raises(outer, inner):
    with pytest.raises(RuntimeError, match="no second derivative"):
        outer(inner(laplacian_penalty, 0), 1)(draw_normal(5, 3), draw_normal(5, 2, seed=1))


def compile_function(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def test_penalty_compiles_with_mask(inputs):
    z, h, scale, mask = inputs
    torch.testing.assert_close(
        evaluate_with_gradients(compile_function(laplacian_penalty), z, h, scale=scale, mask=mask),
        evaluate_with_gradients(reference.laplacian_penalty, z, h, scale=scale, mask=mask),
    )


# The tests below don't depend on the kernel and are slow to trace, so they use one back end.


@pytest.mark.parametrize("dynamic", [False, True])
def test_penalty_compiles_for_any_bandwidth_and_size(dynamic):
    function = compile_function(laplacian_penalty, dynamic=dynamic)
    for b, scale in [(6, 0.5), (7, 0.7), (8, torch.tensor(0.9))]:
        z, h, mask = make_padded_batch(b, [4, 5])
        torch.testing.assert_close(
            evaluate_with_gradients(function, z, h, scale=scale, mask=mask),
            evaluate_with_gradients(reference.laplacian_penalty, z, h, scale=scale, mask=mask),
        )


def test_penalty_compiles_under_autocast():
    z, h = draw_normal(6, 3).float(), draw_normal(6, 2, seed=1).bfloat16()
    with torch.autocast("cpu"):
        actual = compile_function(laplacian_penalty)(z, h)
    torch.testing.assert_close(actual, reference.laplacian_penalty(z, h.float()))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", ["grad", "vmap(grad)", "grad(vmap)"])
def test_penalty_compiles_inside_transforms(inputs, name):
    torch.testing.assert_close(
        compile_function(GRADIENTS[name])(*inputs), compute_reference(*inputs)[1]
    )


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("forward", [run_jvp, run_dual_tensors])
def test_penalty_compiles_inside_forward_mode(inputs, forward):
    tangent, expected = make_tangent_case(inputs)
    torch.testing.assert_close(compile_function(forward)(*inputs, tangent), expected)
