"""The fused steps against the PyTorch ones, and those against the losses' formulas."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from lite_ext import reference
from lite_ext.estimators.presets import PaperLoss, PaperSchedule
from lite_ext.nn.dense import DenseStack
from lite_ext.nn.effect_network import EffectData, EffectLoss, EffectNetwork, Link, Regularization
from lite_ext.nn.optimizer import OptimizerState
from lite_ext.nn.schedule import Schedule
from lite_ext.nn.steps import FusedSteps, RoundPlan, TorchSteps
from lite_ext.nn.surrogate_network import Likelihoods, SurrogateData, SurrogateNetwork
from lite_ext.nn.weights import get_input_weights
from tests.nn.test_dense import as_numpy, as_sparse, make_ramped_rows

ROW_COUNT, NOISE_VARIANCE = 600, np.array([0.7])
TRAINING_ROWS = np.random.default_rng(0).permutation(ROW_COUNT)[:530]
LINKS = [Link(), Link("growth", ceiling=0.1), Link("logistic", rate=0.2, centre=0.3, unit=0.4)]
PRIORS = Regularization(2.0, 0.6, sparsity=0.5, tie=30, weight_decay=20)


def draw_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def draw_weights(objective):
    weights = torch.from_numpy(objective.draw_initial_weights(1, np.random.RandomState(0)))
    return weights + 0.1 * draw_normal(*weights.shape)


def run_blocks(
    boundaries,
    fused,
    objective,
    data,
    b,
    *,
    rate=1e-3,
    max_blocks=1,
    threads=1,
    schedule_class=Schedule,
):
    """Run the steps between consecutive `boundaries`; return the state and the held-out loss."""
    schedule, state = (
        schedule_class(rate, b, 10, 10, 1),
        OptimizerState.from_weights(draw_weights(objective)),
    )
    state.second_moment.fill_(1e-2)  # or the first step would be the gradient's sign
    plan = RoundPlan(
        objective,
        schedule,
        objective.build_weight_priors(ROW_COUNT),
        b,
        boundaries[0],
        boundaries[-1],
        max_blocks,
    )
    if fused:
        data, arrays = (x._make(map(as_numpy, x)) for x in (data, state))
        steps = FusedSteps(plan, data, TRAINING_ROWS, arrays, threads)
    else:
        steps = TorchSteps(plan, data, [TRAINING_ROWS], state)
    for start, stop in pairwise(boundaries):
        steps.run(start, stop, NOISE_VARIANCE)
    held_out = (np if fused else torch).arange(100, 400)
    return *state, torch.from_numpy(steps.compute_held_out_losses([held_out]))


def assert_fused_matches_torch(objective, data, b, **options):
    actuals = run_blocks([1, 2, 7], True, objective, data, b, **options)
    for actual, expected in zip(
        actuals, run_blocks([1, 7], False, objective, data, b, **options), strict=True
    ):
        assert (actual - expected).norm() <= 2e-4 * expected.norm()


def make_input(columns, form):
    x = draw_normal(ROW_COUNT, columns).relu()
    if form == "ramped":
        return make_ramped_rows(x[:, : columns // 2], columns - columns // 2, run_length=18)
    return {"dense": x, "half": x.half(), "sparse": as_sparse(x)}[form]


@given(
    trunk=st.lists(st.integers(3, 70), min_size=2, max_size=4),
    head=st.lists(st.integers(2, 40), max_size=2),
    head_count=st.sampled_from([2, 3, 25]),
    link=st.sampled_from(LINKS),
    alpha=st.sampled_from([0, 2.0]),
    b=st.sampled_from([1, 7, 100, 259, 515]),
    form=st.sampled_from(["dense", "half", "sparse", "ramped"]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_fused_steps_match_torch_for_effect_loss(
    instruction_set, trunk, head, head_count, link, alpha, b, form, flags
):
    dose, weighted, paper = flags
    heads = DenseStack((trunk[-1], *head, link.outputs), copies=head_count)
    network = EffectNetwork(DenseStack(tuple(trunk), "unit" if paper else "elu"), heads, link)
    objective = (PaperLoss if paper else EffectLoss)(
        network, Regularization(alpha, 0.6, 0.5, 30, 20)
    )
    treatment = (
        draw_normal(ROW_COUNT, head_count).softmax(1)
        if dose
        else draw_normal(ROW_COUNT, head_count).argmax(1)
    )
    weight = draw_normal(ROW_COUNT, 1)[:, 0].abs() if weighted else None
    data = EffectData(make_input(trunk[0], form), draw_normal(ROW_COUNT), treatment, weight)
    options = {"max_blocks": 4, "schedule_class": PaperSchedule} if paper else {}
    assert_fused_matches_torch(objective, data, b, **options)


def make_surrogate_problem(hidden=(6,)):
    stacks = DenseStack((4, *hidden, 3)), DenseStack((3, 2)), DenseStack((5, 4, 1))
    kinds = torch.tensor([True, False, False]), torch.tensor([False, True, False])
    likelihoods = Likelihoods(*kinds, torch.tensor([0.4, 0, 0]))
    targets = torch.stack(
        [torch.arange(ROW_COUNT) % 2, torch.arange(ROW_COUNT) % 5, draw_normal(ROW_COUNT)], 1
    )
    targets[::7, 1] = torch.nan
    network = SurrogateNetwork(*stacks, likelihoods, 0.7, sparsity=0.5, weight_decay=0)
    return network, SurrogateData(draw_normal(ROW_COUNT, 4), draw_normal(ROW_COUNT, 2), targets)


@pytest.mark.parametrize(("hidden", "b"), [((), 1), ((33, 17), 300)])
def test_fused_steps_match_torch_for_surrogate_loss(instruction_set, hidden, b):
    assert_fused_matches_torch(*make_surrogate_problem(hidden), b, max_blocks=4)


def make_effect_problem(link, width=6):
    trunk, heads = DenseStack((4, width, 5), "unit"), DenseStack((5, 7, link.outputs), copies=3)
    data = EffectData(
        draw_normal(ROW_COUNT, 4),
        draw_normal(ROW_COUNT),
        torch.arange(ROW_COUNT) % 3,
        draw_normal(ROW_COUNT, 1)[:, 0].abs(),
    )
    return EffectLoss(EffectNetwork(trunk, heads, link), PRIORS), data


def test_fused_steps_are_bitwise_equal_for_any_thread_count():
    problem = make_effect_problem(Link(), width=4000)
    one, three = (run_blocks([0, 3], True, *problem, 515, max_blocks=4, threads=n) for n in (1, 3))
    assert all(map(torch.equal, one, three))


def compute_gradient_and_rows(objective, data):
    """A step with rate 0, after the warm-up, leaves 0.1 times the gradient in the first moment."""
    return 10 * run_blocks([2, 3], False, objective, data, 30, rate=0)[1], TRAINING_ROWS[
        None, 60:90
    ]


def apply_stack(stack, weights, x):
    outputs = [
        reference.apply_dense_stack(x, w, stack.widths, stack.ending)
        for w in weights.chunk(stack.copies, 1)
    ]
    return torch.cat(outputs, -1)


def compute_lasso(stack, weights):
    norms = get_input_weights(stack, weights).norm(dim=-1)
    return 0.5 * (0.7 / ROW_COUNT) ** 0.5 * (5 * norms).log1p().sum() / 5


def assert_gradient(gradient, loss, weights):
    expected = torch.autograd.grad(loss, weights)[0]
    torch.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("link", "formula"),
    [
        (Link(), lambda o: o),
        (Link("growth", ceiling=9), lambda o: o[..., ::2] + o[..., 1::2].exp() - 1),
        (Link("logistic", centre=0.3, unit=0.4), lambda o: ((2 * o).sigmoid() - 0.3) / 0.4),
    ],
)
def test_effect_loss_gradient_matches_formula(link, formula):
    objective, data = make_effect_problem(link)
    gradient, rows = compute_gradient_and_rows(objective, data)
    weights, trunk = draw_weights(objective).requires_grad_(), objective.network.trunk

    z = apply_stack(trunk, weights[:, : trunk.size], data.x[rows])
    h = formula(apply_stack(objective.network.heads, weights[:, trunk.size :], z))
    errors = data.weight[rows] * (h[0, range(30), data.treatment[rows]] - data.y[rows]) ** 2
    tied = weights[:, trunk.size :].unflatten(1, (3, -1))[..., : -link.outputs]
    priors = (
        2 * reference.laplacian_penalty(z, h, 0.6).sum() + 10 / ROW_COUNT * weights.square().sum()
    )
    priors += 15 / ROW_COUNT * (tied - tied.mean(1, keepdim=True)).square().sum()
    assert_gradient(gradient, errors.mean() + 0.7 * priors + compute_lasso(trunk, weights), weights)


def test_surrogate_loss_gradient_matches_formula():
    network, data = make_surrogate_problem()
    gradient, rows = compute_gradient_and_rows(network, data)
    weights = draw_weights(network).requires_grad_()
    stacks = network.trunk, network.decoder, network.head

    trunk, decoder, head, dispersion = weights.split([*(stack.size for stack in stacks), 3], 1)
    phi, (flag, count, y) = (
        apply_stack(stacks[0], trunk, data.x[rows]),
        data.targets[rows].unbind(-1),
    )
    is_observed, count = count.isfinite(), count.nan_to_num()
    logit, log_rate = apply_stack(stacks[1], decoder, phi).unbind(-1)
    index = apply_stack(stacks[2], head, torch.cat([phi, data.secondary[rows]], -1))[..., 0]
    poisson = torch.xlogy(count, count) - count * log_rate - count + log_rate.exp()
    poisson = poisson / dispersion[:, 1:2].exp() + dispersion[:, 1:2] / 2
    bernoulli = functional.binary_cross_entropy_with_logits(logit + 0.4, flag, reduction="none")
    gaussian = ((y - index) ** 2 / dispersion[:, 2:].exp() + dispersion[:, 2:]) / 2
    loss = (gaussian + 0.7 * (bernoulli + poisson * is_observed)).mean()
    assert_gradient(gradient, loss + compute_lasso(stacks[0], weights), weights)
