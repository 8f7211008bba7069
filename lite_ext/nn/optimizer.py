"""An Adam step with priors on the weights, in PyTorch. `csrc/cpu/train.h` is the fused form."""

__lazy_modules__ = ["torch", "lite_ext.ops"]

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import _lite_ext_cpu
import torch

from lite_ext.nn.arrays import get_namespace
from lite_ext.ops import torch_internals
from lite_ext.utils.devices import Array

_CONCAVITY = 5.0  # The lasso's gradient halves for a group of norm 1 / _CONCAVITY.
_NORM_EPSILON = 1e-4  # keeps the gradient of an all-zero group finite


class WeightPriors(NamedTuple):
    """Regularisation terms on each member's weights, for a noise variance v.

    Attributes:
        decay: Multiplies v |w|^2 / 2.
        lasso: Multiplies sqrt(v) log(1 + 5 |w|) / 5 for each of the first `group_count` groups of
            `group_size` weights. This concave group lasso zeroes small groups and barely shrinks
            large ones.
        tie: Multiplies v / 2 times the squared distance of each of the last `copy_count` blocks of
            `copy_size` weights from their mean, over the first `tied_size` weights of each.

    `decay` and `lasso` are also multiplied by the step's warm-up factor.
    """

    decay: float = 0.0
    lasso: float = 0.0
    group_count: int = 0
    group_size: int = 0
    tie: float = 0.0
    copy_count: int = 0
    copy_size: int = 0
    tied_size: int = 0

    def to_native(self, size: int) -> object:
        """The CPU kernels' view of these priors, for members of `size` weights."""
        required_size = max(self.group_count * self.group_size, self.copy_count * self.copy_size)
        if required_size > size or self.tied_size > self.copy_size:
            raise ValueError(f"{self} is out of range for a member with {size} weights.")
        return _lite_ext_cpu.WeightPriors(
            **self._asdict(), concavity=_CONCAVITY, norm_epsilon=_NORM_EPSILON
        )

    def make_gradient_adder(
        self, weights: Array, noise_variance: Array
    ) -> Callable[[Array, float], None]:
        """Return a function (gradient, warm_up) that adds the priors' gradient at `weights`.

        `noise_variance` is (members,). The factors that depend only on it are computed once, here.
        """
        noise_variance = noise_variance[:, None, None]
        # The lasso divides by (|w| + epsilon) (1 + concavity (|w| + epsilon)) / sqrt(v).
        constant = _NORM_EPSILON * (1 + _CONCAVITY * _NORM_EPSILON) * noise_variance.rsqrt()
        linear = (1 + 2 * _CONCAVITY * _NORM_EPSILON) * noise_variance.rsqrt()
        quadratic = _CONCAVITY * noise_variance.rsqrt()
        identity = torch.eye(self.copy_count, dtype=weights.dtype, device=weights.device)
        centring = (identity - 1 / max(self.copy_count, 1)) * noise_variance

        def add_gradient(gradient: Array, warm_up: float) -> None:
            if self.decay:
                gradient.addcmul_(weights, noise_variance[:, 0], value=self.decay * warm_up)
            if self.lasso:
                w = self._get_groups(weights)
                norms = w.norm(dim=-1, keepdim=True)
                damping = constant.addcmul(norms, linear.addcmul(norms, quadratic))
                self._get_groups(gradient).addcdiv_(w, damping, value=self.lasso * warm_up)
            if self.tie:
                self._get_tied(gradient).baddbmm_(centring, self._get_tied(weights), alpha=self.tie)

        return add_gradient

    def _get_groups(self, weights: Array) -> Array:
        groups = weights[:, : self.group_count * self.group_size]
        return torch.unflatten(groups, 1, (self.group_count, -1))

    def _get_tied(self, weights: Array) -> Array:
        blocks = weights[:, -self.copy_count * self.copy_size :]
        return torch.unflatten(blocks, 1, (self.copy_count, -1))[..., : self.tied_size]


class OptimizerState(NamedTuple):
    """The arrays that a step updates. Each is (members, size), float32 and contiguous."""

    weights: Array
    first_moment: Array
    second_moment: Array
    average: Array  # the weights' moving average

    @classmethod
    def from_weights(cls, weights: Array) -> Self:
        xp = get_namespace(weights)
        first, average = (xp.asarray(weights, copy=True) for _ in range(2))
        return cls(first, xp.zeros_like(weights), xp.zeros_like(weights), average)


@dataclass(frozen=True)
class Adam:
    beta2: float
    averaging_rate: float  # the moving average's coefficient for the newest weights
    beta1: float = 0.9
    epsilon: float = 1e-8

    def step(self, state: OptimizerState, gradient: Array, count: Array, lr: float) -> None:
        """Take step number `count`, from 1, which is a float32 scalar on the device."""
        # The kernel of torch.optim.Adam(fused=True), whose Python costs more than a step.
        torch_internals.apply_fused_adam(
            [state.weights],
            [gradient],
            [state.first_moment],
            [state.second_moment],
            [],
            [count],
            lr=lr,
            beta1=self.beta1,
            beta2=self.beta2,
            weight_decay=0,
            eps=self.epsilon,
            amsgrad=False,
            maximize=False,
        )
        state.average.lerp_(state.weights, self.averaging_rate)
