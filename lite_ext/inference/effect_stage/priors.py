"""The hyperparameters of the effect stage's prior.

They were chosen on three quarters of `bench.league`, on other tables and on IHDP. They are not
saved in a model. `EffectMixture` reads `DEFAULT_PRIORS` at call time, so an ablation can use

    mock.patch.object(priors, "DEFAULT_PRIORS", replace(priors.DEFAULT_PRIORS, ...))
"""

from dataclasses import dataclass, replace

type Numbers = tuple[float, ...]
type RampShapes = tuple[tuple[tuple[float, float], float], ...]  # ((low, high) quantiles, weight)

# Quantiles of a column: its range without the outliers, and its central part.
FULL_RANGE, CENTRAL_RANGE = (0.005, 0.995), (0.1, 0.9)


@dataclass(frozen=True)
class EffectPriors:
    """Each scale is a standard deviation, in units of the noise's standard deviation."""

    # Of one sparse term. A mixture shrinks weak terms strongly and strong terms little. The last
    # scale is raised to that of the previous estimate, so that a very strong effect isn't shrunk.
    slab_scales: Numbers = (0.08, 0.2, 0.7)
    slab_probabilities: Numbers = (0.45, 0.45, 0.1)
    # Of the sum of all linear terms, for an effect that is spread over too many columns to be
    # sparse. Zero disables that component, and the last scale is raised like the last slab.
    diffuse_scales: Numbers = (0, 0.07, 0.14, 0.28, 0.7)
    diffuse_probabilities: Numbers = (0.6, 0.12, 0.14, 0.1, 0.04)
    # Of 0, 1, 2, ... sparse terms. The sampler's time grows with the largest size.
    model_size_probabilities: Numbers = (0.2, 0.17, 0.18, 0.18, 0.13, 0.09, 0.05)

    # Of each type of term. A less probable type needs more evidence to enter the model.
    single_ramp_probability: float = 0.55
    subgroup_probability: float = 0.23  # the product of ramps of two columns
    bump_probability: float = 0.11  # the product of two ramps of one column
    interaction_probability: float = 0.11  # the product of two centred slopes
    # The ramps of one column and their probabilities: two slopes, then hinges, wide steps and
    # narrow steps. The first is the column's linear term. More shapes slow the search.
    ramp_shapes: RampShapes = (
        (FULL_RANGE, 0.27),
        (CENTRAL_RANGE, 0.27),
        *(((FULL_RANGE[0], knot), 0.018) for knot in (0.25, 0.5, 0.75)),
        *(((knot, FULL_RANGE[1]), 0.018) for knot in (0.25, 0.5, 0.75)),
        *(((start, start + 0.4), 0.047) for start in (0.1, 0.3, 0.5)),
        *(((decile / 10 - 0.03, decile / 10 + 0.03), 0.0234) for decile in range(1, 10)),
    )
    # That a ramp reads the baseline. It summarises all features, so it isn't diluted by them.
    baseline_probability: float = 0.12
    # That a term is the unclipped baseline, as for a treatment that multiplies the outcome.
    proportional_probability: float = 0.05

    # A column that differs from its median on a smaller fraction of the rows, such as a rare
    # indicator, has proportionally less prior probability.
    rare_column_fraction: float = 0.2
    # A term supported by this many effective rows loses 1 from its log prior, because a sum over
    # few rows isn't normal.
    small_support_rows: float = 150
    # The floor on a term's standard deviation when it is standardised. It bounds the prior scale of
    # the effect in a small subgroup.
    min_term_std: float = 0.15

    # The prior on the first stage's weight is a Gaussian kernel of this width plus a floor, which
    # lets strong evidence override it.
    first_stage_weight_std: float = 0.15
    first_stage_weight_floor: float = 0.01
    # The odds at the kernel's centre are the ratio of the two components' expected squared errors
    # to this power. A larger power approaches selection of one component.
    first_stage_odds_exponent: float = 3
    # The error expected of a few terms because the dictionary is incomplete, as a fraction of the
    # standard deviation of the first stage's effect.
    approximation_error_fraction: float = 1 / 6

    # That the effect is a multiple of the noise's scale: for any outcome, and for one that zero
    # bounds, such as revenue, which a treatment can't simply shift.
    multiplicative_probabilities: Numbers = (0.15, 0.85)
    # That the treatment changes the rate of extreme outcomes, and the scale of the z-score then.
    tail_probability: float = 0.05
    tail_z_scale: float = 4

    # The scale and term count of a plausible effect. They set the variance that is added when a
    # study is too small to detect one.
    plausible_effect_scale: float = 0.6
    plausible_term_count: float = 3
    # Multiplies the predicted variance, so it is read at prediction time. True effects aren't in
    # the dictionary, so the posterior is overconfident: at 1, one problem in seven of
    # `bench.league` has under 80% coverage.
    variance_inflation: float = 1.5


DEFAULT_PRIORS = EffectPriors()

# For the effect on extreme outcomes. Their regression assumes a constant variance, which finds the
# rows that have the events with the power of a Poisson likelihood. Within those rows it overstates
# the evidence about fivefold, so any refinement of the first term needs that much more.
_REFINEMENT = 1e-5
TAIL_PRIORS = replace(
    DEFAULT_PRIORS,
    model_size_probabilities=(0.3, 0.7, _REFINEMENT, _REFINEMENT**2),
    diffuse_probabilities=(1, *[_REFINEMENT] * 4),
    subgroup_probability=2 * _REFINEMENT,
    bump_probability=_REFINEMENT,
    interaction_probability=_REFINEMENT,
    small_support_rows=600,
)
