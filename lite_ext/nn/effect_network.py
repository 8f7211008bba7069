"""LITE's network and loss: a shared trunk, heads, and the Laplacian penalty.

A row's predicted outcome is basis(t) . heads(z). For arms the basis is one-hot, and for a dose it
weights a few heads. `csrc/cpu/effect_loss.h` is the fused implementation of the same loss.
"""

__lazy_modules__ = ["torch.nn", "lite_ext.ops.penalty"]

import math
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

import _lite_ext_cpu
import numpy as np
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
from lite_ext.ops.penalty import laplacian_penalty
from lite_ext.utils.arrays import get_address
from lite_ext.utils.devices import Array

LinkKind = Literal["identity", "growth", "logistic"]


class EffectData(NamedTuple):
    x: Input
    y: Array  # (n,)
    treatment: Array  # arm codes (n,) in int64, or a basis (n, K)
    weight: Array | None  # (n,), with mean 1


@dataclass(frozen=True)
class Link:
    """The inverse link from a head's outputs to the outcome's mean, in the units of y.

    identity: a.
    growth:   a + exp(b) - 1, for multiplicative outcomes, with b clamped to at most `ceiling`.
    logistic: (sigmoid(2 a + logit(rate)) - centre) / unit.
    """

    kind: LinkKind = "identity"
    ceiling: float = 0.0
    rate: float = 0.5
    centre: float = 0.0
    unit: float = 1.0

    @property
    def outputs(self) -> int:
        return 2 if self.kind == "growth" else 1

    @property
    def offset(self) -> float:
        return math.log(self.rate / (1 - self.rate))

    def __call__(self, outputs: Array) -> Array:
        if self.kind == "growth":
            xp = get_namespace(outputs)
            additive, log_growth = xp.moveaxis(outputs.reshape(*outputs.shape[:-1], -1, 2), -1, 0)
            return additive + xp.exp(clamp_straight_through(log_growth, high=self.ceiling)) - 1
        if self.kind == "logistic":
            return (apply_sigmoid(2 * outputs + self.offset) - self.centre) / self.unit
        return outputs


@dataclass(frozen=True)
class EffectNetwork:
    """A member's weights are its trunk's, then its heads'."""

    trunk: DenseStack
    heads: DenseStack
    link: Link

    def __call__(self, weights: Array, x: Input, rows: Array | None = None) -> Array:
        """Each head's mean outcome: (members, b, K)."""
        return self.forward(weights, x, rows)[1]

    def forward(self, weights: Array, x: Input, rows: Array | None = None) -> tuple[Array, Array]:
        """The representation z, and the heads' means."""
        trunk, heads = split_weights(weights, [self.trunk.size, self.heads.size])
        z = self.trunk(trunk, x, rows)
        return z, self.link(self.heads(heads, z))


@dataclass(frozen=True)
class Regularization:
    """The regularisation terms added to the mean squared error.

    Each term is weighted by the noise variance v, as a Bayesian prior would be, so that its
    influence falls as the signal-to-noise ratio rises.
    """

    alpha: float  # the Laplacian penalty, times v
    scale: float  # the penalty's relative bandwidth
    sparsity: float = 0.0  # a group lasso on the inputs, times sqrt(v / n)
    tie: float = 0.0  # half the squared distance of each head from their mean, times v / n
    weight_decay: float = 0.0  # half the squared weights, times v / n


@dataclass(frozen=True)
class EffectLoss:
    """An `Objective` for a standardised outcome."""

    network: EffectNetwork
    priors: Regularization

    penalty_in_held_out_loss: ClassVar[bool] = False

    def draw_initial_weights(self, member_count: int, rng: np.random.RandomState) -> Weights:
        """All heads get the same weights, so the initial treatment effect is zero."""
        stacks = self.network.trunk, self.network.heads
        return draw_initial_weights(stacks, member_count, rng, equal_copies=True)

    def build_weight_priors(self, row_count: float) -> WeightPriors:
        trunk, heads = self.network.trunk, self.network.heads
        head_size = heads.size // heads.copies
        return WeightPriors(
            decay=self.priors.weight_decay / row_count,
            lasso=self.priors.sparsity / math.sqrt(row_count),
            group_count=trunk.widths[0],
            group_size=trunk.widths[1],
            tie=self.priors.tie / row_count,
            copy_count=heads.copies,
            copy_size=head_size,
            tied_size=head_size - heads.widths[-1],  # no output biases, so heads can differ
        )

    def compute_loss(self, batch: EffectData, weights: Array, noise_variance: Array) -> Array:
        z, h = self.network.forward(weights, batch.x)
        loss = _compute_mse(h, batch.y, batch.treatment, batch.weight)
        if not self.priors.alpha:
            return loss
        alpha = self.priors.alpha * noise_variance
        return loss + alpha * laplacian_penalty(z, h, self.priors.scale)

    def compute_held_out_loss(self, data: EffectData, weights: Array, rows: Array) -> Array:
        z, h = self.network.forward(weights, data.x, rows)
        weight = None if data.weight is None else data.weight[rows]
        loss = _compute_mse(h, data.y[rows], data.treatment[rows], weight)
        if not (self.priors.alpha and self.penalty_in_held_out_loss):
            return loss
        return loss + self.priors.alpha * laplacian_penalty(z, h, self.priors.scale)

    def compute_null_loss(self, data: EffectData, rows: Array) -> float | None:
        squares = data.y[rows] ** 2
        return float((squares if data.weight is None else squares * data.weight[rows]).mean())

    def to_native(self, data: EffectData) -> object:
        network, link, has_arms = self.network, self.network.link, data.treatment.ndim == 1
        return _lite_ext_cpu.EffectArgs(
            trunk=network.trunk.to_native(data.x),
            heads=network.heads.to_native(),
            y=get_address(data.y, np.float32),
            arm=get_address(data.treatment if has_arms else None, np.int64),
            basis=get_address(None if has_arms else data.treatment, np.float32),
            weight=get_address(data.weight, np.float32),
            link=get_args(LinkKind).index(link.kind),
            ceiling=link.ceiling,
            offset=link.offset,
            centre=link.centre,
            unit=link.unit,
            alpha=self.priors.alpha,
            scale=self.priors.scale,
            penalty_in_held_out_loss=self.penalty_in_held_out_loss,
        )


def _compute_mse(h: Array, y: Array, treatment: Array, weight: Array | None) -> Array:
    """Each member's weighted mean squared error, from the heads' means h (members, b, K)."""
    if treatment.ndim < h.ndim:
        predicted = h.gather(-1, treatment[..., None]).squeeze(-1)
    else:
        predicted = (h * treatment).sum(-1)
    errors = functional.mse_loss(predicted, y, reduction="none")
    return (errors if weight is None else errors * weight).mean(-1)
