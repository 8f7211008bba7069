"""The surrogate encoder's network and loss.

phi = trunk(x), a linear decoder predicts S from phi, and a head predicts Y from (phi, S). The loss
is -log p(Y | phi, S) - lambda log p(S | phi), which bounds the two mutual informations of the
objective up to constants. Each outcome contributes (deviance / dispersion + log dispersion) / 2.
`csrc/cpu/surrogate_loss.h` is the fused implementation of the same loss.
"""

__lazy_modules__ = ["torch", "torch.nn"]

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import _lite_ext_cpu
import numpy as np
import torch
from torch.nn import functional

from lite_ext.nn.arrays import (
    apply_sigmoid,
    clamp_straight_through,
    get_namespace,
    split_weights,
)
from lite_ext.nn.dense import DenseStack
from lite_ext.nn.inputs import Input
from lite_ext.nn.optimizer import WeightPriors
from lite_ext.nn.weights import Weights, draw_initial_weights
from lite_ext.utils.arrays import get_address
from lite_ext.utils.devices import Array

_MAX_LOG_RATE = 8.0  # keeps a Poisson mean and its gradient from overflowing
_MIN_LOG_DISPERSION = -6.0  # keeps an exactly predicted outcome from dominating the loss


class SurrogateData(NamedTuple):
    x: Input
    secondary: Array  # (n, q): standardised and complete, for the head
    targets: Array  # (n, q + 1): S then Y, in their likelihoods' units, NaN where missing


@dataclass(frozen=True, eq=False)
class Likelihoods:
    """For each outcome: Bernoulli if `binary`, overdispersed Poisson if `count`, else Gaussian."""

    binary: Array
    count: Array
    offset: Array  # added to the network's output, so that an untrained one predicts the mean

    def mean(self, output: Array) -> Array:
        xp = get_namespace(output)
        rate = xp.exp(clamp_straight_through(output, high=_MAX_LOG_RATE))
        probability = apply_sigmoid(output + self.offset)
        return xp.where(self.binary, probability, xp.where(self.count, rate, output))

    def compute_deviance(self, output: Array, y: Array) -> Array:
        mean, logit = self.mean(output), output + self.offset
        bernoulli = 2 * (functional.softplus(logit) - y * logit)
        poisson = 2 * (y * (y.clamp(min=1e-30).log() - output - 1) + mean)
        return torch.where(
            self.binary, bernoulli, torch.where(self.count, poisson, (y - mean) ** 2)
        )


@dataclass(frozen=True, eq=False)
class SurrogateNetwork:
    """An `Objective`. A member's weights: trunk, decoder, head, then each log dispersion."""

    trunk: DenseStack
    decoder: DenseStack
    head: DenseStack
    likelihoods: Likelihoods
    secondary_weight: float  # lambda
    sparsity: float  # a group lasso on the inputs, divided by sqrt(n)
    weight_decay: float  # divided by n

    @cached_property
    def _sizes(self) -> list[int]:
        return [self.trunk.size, self.decoder.size, self.head.size, len(self.likelihoods.offset)]

    def draw_initial_weights(self, member_count: int, rng: np.random.RandomState) -> Weights:
        stacks = self.trunk, self.decoder, self.head
        weights = draw_initial_weights(stacks, member_count, rng)
        return np.pad(weights, [(0, 0), (0, self._sizes[-1])])

    def encode(self, weights: Array, x: Input, rows: Array | None = None) -> Array:
        return self.trunk(weights[:, : self.trunk.size], x, rows)

    def compute_outputs(self, weights: Array, phi: Array, secondary: Array) -> Array:
        """(members, b, q + 1): the linear predictors of S and Y, for `likelihoods.mean`."""
        xp, (_, decoder, head, _) = get_namespace(weights), split_weights(weights, self._sizes)
        secondary = xp.broadcast_to(secondary, (*phi.shape[:2], secondary.shape[-1]))
        head_input = xp.concatenate([phi, secondary], -1)
        return xp.concatenate([self.decoder(decoder, phi), self.head(head, head_input)], -1)

    def build_weight_priors(self, row_count: float) -> WeightPriors:
        lasso = self.sparsity / row_count**0.5
        return WeightPriors(self.weight_decay / row_count, lasso, *self.trunk.widths[:2])

    def compute_loss(self, batch: SurrogateData, weights: Array, noise_variance: Array) -> Array:
        phi = self.encode(weights, batch.x)
        terms = self._compute_terms(weights, phi, batch.secondary, batch.targets)
        secondary, long_term = terms.split_with_sizes([terms.shape[1] - 1, 1], 1)
        return self.secondary_weight * secondary.sum(1) + long_term.squeeze(1)

    def compute_held_out_loss(self, data: SurrogateData, weights: Array, rows: Array) -> Array:
        """Without lambda, so that candidates with different lambdas can be compared."""
        phi = self.encode(weights, data.x, rows)
        return self._compute_terms(weights, phi, data.secondary[rows], data.targets[rows]).sum(1)

    def compute_null_loss(self, data: SurrogateData, rows: Array) -> None:
        """The dispersions already scale the likelihood relative to the priors."""

    def to_native(self, data: SurrogateData) -> object:
        return _lite_ext_cpu.SurrogateArgs(
            trunk=self.trunk.to_native(data.x),
            decoder=self.decoder.to_native(),
            head=self.head.to_native(),
            secondary=get_address(data.secondary, np.float32),
            targets=get_address(data.targets, np.float32),
            binary=get_address(self.likelihoods.binary, np.bool_),
            count=get_address(self.likelihoods.count, np.bool_),
            offset=get_address(self.likelihoods.offset, np.float32),
            secondary_weight=self.secondary_weight,
            max_log_rate=_MAX_LOG_RATE,
            min_log_dispersion=_MIN_LOG_DISPERSION,
        )

    def _compute_terms(self, weights: Array, phi: Array, secondary: Array, y: Array) -> Array:
        """Each outcome's term of the loss: (members, q + 1)."""
        output = self.compute_outputs(weights, phi, secondary)
        learned = weights[:, None, -self._sizes[-1] :]
        clamped = clamp_straight_through(learned, low=_MIN_LOG_DISPERSION)
        log_dispersion = clamped * ~self.likelihoods.binary
        deviances = self.likelihoods.compute_deviance(output, y.nan_to_num())
        terms = deviances / log_dispersion.exp() + log_dispersion
        return torch.where(y.isnan(), 0, terms).mean(1) / 2
