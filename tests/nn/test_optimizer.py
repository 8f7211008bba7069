import pytest
import torch

from lite_ext.nn.optimizer import Adam, OptimizerState, WeightPriors


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run_adam_steps(member_count, size, priors):
    state = OptimizerState.from_weights(draw_normal(member_count, size))
    state.average.zero_()
    for count in (1, 2, 3):
        gradient = draw_normal(member_count, size, seed=count)
        priors.make_gradient_adder(state.weights, torch.ones(member_count))(gradient, 1)
        Adam(0.99, 0.3).step(state, gradient, torch.tensor(float(count)), 0.01)
    return state.weights, state.average, [state.first_moment, state.second_moment]


def run_autograd_steps(member_count, size, priors):
    weights = draw_normal(member_count, size).requires_grad_()
    optimizer, average = torch.optim.Adam([weights], 0.01, (0.9, 0.99)), 0
    for count in (1, 2, 3):
        groups = weights[:, : priors.group_count * priors.group_size].view(
            member_count, priors.group_count, -1
        )
        tied = weights[:, -priors.copy_count * priors.copy_size :].view(
            member_count, priors.copy_count, -1
        )
        loss = (weights * draw_normal(member_count, size, seed=count)).sum()
        loss += priors.decay / 2 * weights.square().sum()
        loss += priors.lasso / 5 * (5 * groups.norm(dim=-1)).log1p().sum()
        loss += priors.tie / 2 * (tied - tied.mean(1, True))[..., : priors.tied_size].square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        average = 0.7 * average + 0.3 * weights.detach()
    state = optimizer.state[weights]
    return weights.detach(), average, [state["exp_avg"], state["exp_avg_sq"]]


def test_adam_step_matches_torch_adam_on_documented_loss():
    priors = WeightPriors(0.3, 2.0, 4, 5, 0.7, 3, 6, 4)
    actual = run_adam_steps(2, 45, priors)
    torch.testing.assert_close(actual, run_autograd_steps(2, 45, priors), rtol=1e-3, atol=1e-4)


def test_to_native_rejects_out_of_range_priors():
    with pytest.raises(ValueError, match="out of range"):
        WeightPriors(lasso=1, group_count=5, group_size=1).to_native(4)
