"""Censored times, as doubly robust pseudo-outcomes (Rubin and van der Laan 2007).

The outcome is min(T, horizon), whose mean is the restricted mean survival time. Its pseudo-outcome
is the survival model's prediction, plus each period's update of that prediction over the row's
probability of being uncensored then. Its mean given the covariates and the arm is right if either
the survival model or the censoring model is. Without censoring it is the outcome itself.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from lite_ext.data.sample import Sample, SurvivalCurves, compute_pseudo_outcome
from lite_ext.data.times import MIN_FOLLOWED_FRACTION, Times
from lite_ext.inference.hazards import HazardModel, fit_risk_index
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Floats, iter_chunks
from lite_ext.utils.threads import map_in_threads

_CURVE_POINTS = 12  # Each costs a float32 per row and arm.
_MAX_HAZARD = 0.999  # keeps the survival probabilities positive
_CELLS_PER_PERIOD = 8  # the temporary values per row and period, which set the chunk size


def apply_censoring(
    sample: Sample, time: Any, event: Any, horizon: float | None, rng: np.random.Generator
) -> Sample:
    """Return `sample` with the pseudo-outcome of min(`time`, `horizon`) as its outcome."""
    times = Times.from_inputs(time, event, horizon, sample.covariates.table)
    times.require_follow_up(sample.arms, sample.arm)
    count, processes = times.period_count, (times.events, times.censorings)
    indices = np.array(
        map_in_threads(
            lambda x: fit_risk_index(sample, x[0], count, x[1]),
            [*zip(processes, rng.spawn(2), strict=True)],
        )
    )
    points = np.unique(np.ceil(np.linspace(0, count, _CURVE_POINTS + 1)[1:]).astype(int) - 1)
    y, has_overlap = np.empty(len(sample)), np.empty(len(sample), bool)
    observed = np.empty((len(points), len(sample)), np.float32)
    modelled = np.empty((*observed.shape, len(sample.arms)), np.float32)
    period_means = _compute_period_means(times)
    for k, (risk, censoring_risk) in enumerate(np.moveaxis(indices, 2, 0)):
        weights = (sample.arm == k) * sample.design.weights
        event_model = HazardModel.fit(times.events, risk, censoring_risk, weights, count)
        censoring_model = HazardModel.fit(times.censorings, censoring_risk, risk, weights, count)
        for chunk in iter_chunks(len(sample), _CELLS_PER_PERIOD * count):
            hazards = event_model(risk[chunk], censoring_risk[chunk], count).clip(max=_MAX_HAZARD)
            survival, in_arm = np.cumprod(1 - hazards, axis=1), sample.arm[chunk] == k
            modelled[:, chunk, k] = survival[:, points].T
            rows = chunk.start + np.flatnonzero(in_arm)
            hazards, survival = hazards[in_arm], survival[in_arm]
            followed = np.cumprod(1 - censoring_model(censoring_risk[rows], risk[rows], count), 1)
            has_overlap[rows] = followed[:, -1] >= MIN_FOLLOWED_FRACTION * survival[:, -1]
            at_risk, is_event = times.events.expand(rows, count)
            inverse = at_risk / followed.clip(MIN_FOLLOWED_FRACTION)

            expected = _compute_expected_times(hazards, period_means, times.edges[-1])
            updated = np.where(is_event, times.time[rows, None], expected[:, 1:])
            y[rows] = compute_pseudo_outcome(updated, expected[:, :-1], inverse)
            # The same for [T > t], at every t at once.
            errors = np.cumsum(inverse * (is_event - hazards) / survival.clip(1e-12), axis=1)
            observed[:, rows] = (survival * (1 - errors))[:, points].T
    is_censored = ~times.events.is_hit & (times.time < times.edges[-1])
    curves = SurvivalCurves(times.edges[1:][points], observed, modelled, is_censored, has_overlap)
    return replace(sample, y=y, is_predicted=True, survival=curves)


def list_curve_studies(study: Study) -> list[Study]:
    """For each time of the survival curves, the study whose outcome is survival past it."""
    curves = study.sample.survival
    assert curves is not None
    return [
        replace(study, sample=replace(study.sample, y=y.astype(float)), outcomes=mu.astype(float))
        for y, mu in zip(curves.observed, curves.modelled, strict=True)
    ]


def _compute_period_means(times: Times) -> Floats:
    """The mean time of each period's events, or its end if it has none."""
    periods, size = times.events.counts[times.events.is_hit] - 1, times.period_count
    counts = np.bincount(periods, minlength=size)
    sums = np.bincount(periods, times.time[times.events.is_hit], size)
    return np.where(counts, sums / counts.clip(1), times.edges[1:])


def _compute_expected_times(hazards: Floats, period_means: Floats, horizon: float) -> Floats:
    """(n, periods + 1): E[min(T, horizon)] for a row that is alive at each edge."""
    expected = np.full((len(hazards), len(period_means) + 1), horizon)
    for j in reversed(range(len(period_means))):
        expected[:, j] = expected[:, j + 1] + hazards[:, j] * (period_means[j] - expected[:, j + 1])
    return expected
