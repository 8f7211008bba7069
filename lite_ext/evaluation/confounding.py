"""Diagnostics for confounding: overlap, covariate balance, sensitivity and a placebo test."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from lite_ext.data.columns import as_column, encode_groups
from lite_ext.data.design import Design
from lite_ext.evaluation.averages import average_effect, effect_on_treated
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Codes, Floats


def overlap(study: Study, *, n_bins: int = 25) -> pd.DataFrame:
    """Compute histograms of each treated arm's propensity against the control.

    For arm k, the propensity is P(arm k | X, arm k or control), on the rows of those two arms.

    Args:
        study: The evaluation data.
        n_bins: The number of equal-width bins between 0 and 1.

    Returns:
        One row per treated arm and bin, with `arm`, the bin's edges `low` and `high`, and the row
        counts `treated` and `control`.
    """
    study.require_arms("overlap")
    edges, frames = np.linspace(0, 1, n_bins + 1), []
    for k, arm in enumerate(study.arms[1:], 1):
        counts = {}
        for name, code in ("treated", k), ("control", 0):
            control, treated = study.propensity[study.arm == code][:, [0, k]].T
            counts[name] = np.histogram(treated / (treated + control), edges)[0]
        frames.append(pd.DataFrame({"arm": arm, "low": edges[:-1], "high": edges[1:], **counts}))
    return pd.concat(frames, ignore_index=True)


def balance(study: Study, *, on_treated: bool = False) -> pd.DataFrame:
    """Compute each covariate's absolute standardised mean difference from the control.

    Each value is the maximum over the treated arms, and over a category's levels.

    Args:
        study: The evaluation data.
        on_treated: Whether the weights target the treated rows instead of all rows.

    Returns:
        One row per `covariate`, with the difference `before` and `after` inverse propensity
        weighting, in descending order of `before`.
    """
    study.require_arms("balance")
    covariates, differences = study.covariates, _compute_mean_differences(study, on_treated)
    before, after = map(covariates.reduce_max_by_column, differences)
    frame = pd.DataFrame({"covariate": covariates.features.names, "before": before, "after": after})
    return frame.sort_values("before", ascending=False, kind="stable", ignore_index=True)


def _compute_mean_differences(study: Study, on_treated: bool) -> Floats:
    """Return the maximum absolute standardised differences (2, width), unweighted and weighted."""
    weights = [study.compute_ipw(k, on_treated=on_treated) for k in range(1, len(study.arms))]
    sums, squares = np.zeros((2, study.covariates.features.width, 4 * len(weights)))
    totals = np.zeros(4 * len(weights))
    for rows, chunk in study.covariates.iter_chunks():
        arm, weight = study.arm[rows, None], np.column_stack([w[rows] for w in weights])
        unweighted = arm == np.arange(1, len(study.arms)), np.broadcast_to(arm == 0, weight.shape)
        group_weights = np.hstack([*unweighted, weight.clip(0), (-weight).clip(0)])
        group_weights *= study.design.weights[rows, None]
        values = chunk.astype(np.float64)
        sums += values.T @ group_weights
        squares += (values * values).T @ group_weights
        totals += group_weights.sum(axis=0)
    # Axes: without or with weights, arm or control, treated arm, feature.
    means, moments = ((x / totals).T.reshape(2, 2, len(weights), -1) for x in (sums, squares))
    pooled_sd = np.sqrt((moments[0] - means[0] ** 2).mean(axis=0).clip(1e-12))
    return np.asarray((np.abs(means[:, 0] - means[:, 1]) / pooled_sd).max(axis=1))


def sensitivity(study: Study, *, on_treated: bool = False, level: float = 0.95) -> pd.DataFrame:
    """Compute the robustness values of each arm's average effect to an unobserved confounder.

    A confounder's strength is its partial R-squared given the covariates, assumed to be equal for
    the outcome and the treatment.

    Args:
        study: The evaluation data.
        on_treated: Whether to use the effect on the treated instead of the average effect.
        level: The confidence level for `to_doubt`.

    Returns:
        One row per treated `arm`. `to_erase` is the strength at which the estimate could be zero,
        and `to_doubt` the strength at which its confidence interval could include zero. For
        comparison, `measured_outcome` and `measured_arm` are the R-squared of all the covariates.
    """
    study.require_arms("sensitivity")
    effects = (effect_on_treated if on_treated else average_effect)(study, level=level)
    weights = study.design.weights
    counts = np.bincount(study.arm, weights)
    residual_ss = np.bincount(study.arm, weights * study.compute_residuals() ** 2)
    arm_means = np.bincount(study.arm, weights * study.y) / counts
    total_ss = np.bincount(study.arm, weights * (study.y - arm_means[study.arm]) ** 2)
    rows = []
    for k, effect in enumerate(effects.itertuples(), 1):
        # A confounder of strength r biases the estimate by at most scale * r / sqrt(1 - r).
        weight_variance = study.design.mean(study.compute_ipw(k, on_treated=on_treated) ** 2)
        residual, total = residual_ss[[0, k]].sum(), total_ss[[0, k]].sum()
        scale = np.sqrt(weight_variance * residual / len(study))
        rows.append(
            {
                "to_erase": _compute_robustness_value(abs(effect.estimate), scale),
                "to_doubt": _compute_robustness_value(max(effect.low, -effect.high, 0), scale),
                "measured_outcome": max(1 - residual / total, 0) if total else 0.0,
                "measured_arm": max(1 - (len(study) / counts[[0, k]]).sum() / weight_variance, 0),
            }
        )
    return effects[["arm"]].join(pd.DataFrame(rows))


def _compute_robustness_value(bias: float, scale: float) -> float:
    """Solve scale * r / sqrt(1 - r) = bias for r."""
    return float(2 * bias / (bias + np.hypot(bias, 2 * scale))) if bias else 0.0


def placebo(
    estimate: Callable[[Any], pd.DataFrame | ArrayLike],
    treatment: ArrayLike,
    *,
    clusters: ArrayLike | None = None,
    n_permutations: int = 20,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Run an estimator on permuted treatment labels, for which the true effect is zero.

    Args:
        estimate: Takes the permuted labels, and returns a data frame or each arm's average effect.
        treatment: The observed treatment labels (n,).
        clusters: Cluster labels (n,). If treatment was assigned by cluster, labels are permuted
            between clusters, and otherwise within each cluster.
        n_permutations: The number of calls to `estimate`.
        random_state: The seed of the permutations.

    Returns:
        The concatenated results of `estimate`, with the index of each `permutation`.
    """
    rng, column = np.random.default_rng(random_state), as_column(treatment, "treatment")
    cluster = None if clusters is None else encode_groups(clusters, "cluster", table=column)
    design, arm = Design(len(column), cluster=cluster), pd.factorize(column)[0]
    frames = []
    for permutation in range(n_permutations):
        result = estimate(column.to_numpy()[_permute_rows(design, arm, rng)])
        if not isinstance(result, pd.DataFrame):
            result = pd.DataFrame({"estimate": np.atleast_1d(result)})
        frames.append(result.assign(permutation=permutation))
    return pd.concat(frames, ignore_index=True)


def _permute_rows(design: Design, arm: Codes, rng: np.random.Generator) -> Codes:
    """Return, for each row, the index of the row whose arm it receives."""
    order = rng.permutation(len(arm))
    if design.cluster is None:
        return order
    if design.assigns_whole_clusters(arm):
        first_rows = np.unique(design.cluster, return_index=True)[1]
        return rng.permutation(first_rows)[design.cluster]
    result = np.empty_like(order)
    result[design.cluster.argsort()] = order[design.cluster[order].argsort(kind="stable")]
    return result
