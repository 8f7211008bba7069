"""Bayesian model averaging over regression terms, by collapsed Gibbs sampling on a Gram matrix.

The noise has variance 1, and the coefficients are the sum of two components:

- a diffuse one, Gaussian on a fixed set of terms, with one of a few prior variances;
- a sparse one, of a few slots. A slot is empty or holds one term with one of a few slab variances.

All coefficients are integrated out. A step clears one slot and resamples it from all terms at once,
so a term can be swapped for a similar one without passing through an improbable model. Many short
chains run independently, each in `csrc/cpu/sampler.h`.
"""

from functools import partial
from typing import NamedTuple, Self

import _lite_ext_cpu
import numpy as np
from scipy import linalg, special

from lite_ext.inference.effect_stage.priors import EffectPriors
from lite_ext.inference.ramps import Floats32
from lite_ext.ops import native
from lite_ext.utils.arrays import Codes, Floats, get_address
from lite_ext.utils.threads import map_in_threads

# More of either cost time, and reduce the Monte Carlo error and the initialisation bias.
_CHAINS_PER_TARGET, _BURN_IN_SWEEPS = 10, 2


class SamplerPrior(NamedTuple):
    log_term_probabilities: Floats  # (terms,): that an occupied slot holds each term
    slab_variances: Floats  # (slabs,)
    diffuse_variances: Floats  # (options, terms)
    hyperpriors: EffectPriors  # for the probabilities of the slabs, options and model sizes


class GaussianBlock(NamedTuple):
    """The terms of a Gram matrix that have a Gaussian prior, factorised for marginalisation."""

    terms: Codes
    factor: Floats  # the Cholesky factor of their posterior precision
    whitened: Floats  # their rows of the Gram matrix, solved by `factor`
    log_occam_factor: float  # half the log determinant of the posterior over the prior covariance

    @classmethod
    def fit(cls, gram: Floats, variances: Floats) -> Self:
        """`variances` are the prior variances of the leading terms. Zero excludes a term."""
        terms = np.flatnonzero(variances)
        factor = np.linalg.cholesky(gram[np.ix_(terms, terms)] + np.diag(1 / variances[terms]))
        whitened = linalg.solve_triangular(factor, gram[terms], lower=True, check_finite=False)
        log_occam_factor = -np.log(np.diag(factor)).sum() - np.log(variances[terms]).sum() / 2
        return cls(terms, np.asarray(factor), whitened, log_occam_factor)

    def marginalise_gram(self, gram: Floats) -> Floats:
        return np.asarray(gram - self.whitened.T @ self.whitened)

    def solve_coefficients(self, residuals: Floats, noise: Floats | float = 0.0) -> Floats:
        """Return the posterior mean or, with standard normal `noise`, a draw.

        Each row of `residuals` is a linear combination of the Gram matrix's columns.
        """
        whitened = self.whitened @ residuals.T + noise
        return np.asarray(linalg.solve_triangular(self.factor.T, whitened, check_finite=False).T)


def sample_posterior(
    gram: Floats, prior: SamplerPrior, sweeps: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """Fit one regression per target. The columns of `gram` are the terms, then the targets.

    Returns:
        The posterior means (targets, terms), and the centred draws (targets, draws, terms).
    """
    blocks = map_in_threads(partial(GaussianBlock.fit, gram), list(prior.diffuse_variances))
    model, term_count = (
        ChainModel.from_prior(gram, blocks, prior),
        len(prior.log_term_probabilities),
    )
    targets = np.tile(np.arange(term_count, len(gram)), _CHAINS_PER_TARGET)
    slot_count, uniforms, normals = len(model.log_size) - 1, [], []
    for sweep in range(-_BURN_IN_SWEEPS, sweeps):
        uniforms.append(rng.random((slot_count + 1, len(targets)), np.float32).T)
        normals.append(rng.normal(size=(len(targets), slot_count * (sweep >= 0))))
    inputs = targets.tolist(), np.stack(uniforms, 1), np.stack(normals[_BURN_IN_SWEEPS:], 1)
    chains = map_in_threads(lambda x: model.run_chain(*x), list(zip(*inputs, strict=True)))
    option, means, draws = (np.concatenate(np.stack(x, 1)) for x in zip(*chains, strict=True))
    for k, diffuse in enumerate(blocks):
        rows = np.flatnonzero(option == k)
        cells, noise = np.ix_(rows, diffuse.terms), rng.normal(size=(len(diffuse.terms), len(rows)))
        means[cells] -= diffuse.solve_coefficients(means[rows])
        draws[cells] -= diffuse.solve_coefficients(draws[rows], noise)
    shape = (-1, len(gram) - term_count, term_count)
    mean = -means[:, :term_count].reshape(shape).mean(axis=0)
    return mean, (-draws[:, :term_count].reshape(shape) - mean).swapaxes(0, 1)


class ChainModel(NamedTuple):
    """What a chain reads: the model with the diffuse component integrated out."""

    grams: Floats  # (options, size, size), for each of the diffuse component's prior variances
    log_option: Floats  # (options,): their prior probabilities times their Occam factors
    log_slot: Floats32  # (slabs, terms): the prior of an occupied slot
    log_size: Floats  # (slots + 1,): the prior of one arrangement of that many occupied slots
    slab_variances: Floats

    @classmethod
    def from_prior(cls, gram: Floats, blocks: list[GaussianBlock], prior: SamplerPrior) -> Self:
        log_terms, slab_variances, _, priors = prior
        slot_count = len(priors.model_size_probabilities) - 1
        arrangements = special.comb(slot_count, np.arange(slot_count + 1))
        return cls(
            np.array(map_in_threads(lambda block: block.marginalise_gram(gram), blocks)),
            np.log(priors.diffuse_probabilities) + np.array([x.log_occam_factor for x in blocks]),
            np.add.outer(np.log(priors.slab_probabilities), log_terms, dtype=np.float32),
            np.log(priors.model_size_probabilities / arrangements),
            slab_variances,
        )

    def run_chain(
        self, target: int, uniforms: Floats32, normals: Floats
    ) -> tuple[Codes, Floats, Floats]:
        """Run a sweep per row of `uniforms`, and record one of the last per row of `normals`.

        Returns each recorded sweep's diffuse option, and the mean and a draw of the target less the
        sparse component, as weights on the Gram matrix's columns.
        """
        (option_count, size, _), (slab_count, term_count) = self.grams.shape, self.log_slot.shape
        uniforms, normals = np.ascontiguousarray(uniforms), np.ascontiguousarray(normals)
        options, (means, draws) = (
            np.empty(len(normals), np.int64),
            np.empty((2, len(normals), size)),
        )
        args = _lite_ext_cpu.SamplerArgs(
            size=size,
            term_count=term_count,
            option_count=option_count,
            slot_count=len(self.log_size) - 1,
            slab_count=slab_count,
            grams=get_address(self.grams, np.float64),
            log_option=get_address(self.log_option, np.float64),
            log_slot=get_address(self.log_slot, np.float32),
            log_size=get_address(self.log_size, np.float64),
            slab_variances=get_address(self.slab_variances, np.float64),
        )
        chain = _lite_ext_cpu.ChainArgs(
            target=target,
            burn_in_count=len(uniforms) - len(normals),
            sweep_count=len(normals),
            uniforms=get_address(uniforms, np.float32),
            normals=get_address(normals, np.float64),
            options=options.ctypes.data,
            means=means.ctypes.data,
            draws=draws.ctypes.data,
        )
        native.kernels.run_chain(args, chain)
        return options, means, draws
