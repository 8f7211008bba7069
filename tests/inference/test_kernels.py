"""The native trees, terms and Gibbs chain, each against a plain reference."""

import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from lite_ext.inference.effect_stage.sampler import ChainModel
from lite_ext.inference.ramps import EffectTerms, Ramps
from lite_ext.inference.trees import Trees

ROW_COUNTS = st.sampled_from([1, 7, 64, 129, 1000])


@given(ROW_COUNTS, st.integers(1, 20), st.sampled_from([1, 3]), st.sampled_from([5, 150, 500]))
def test_trees_match_lightgbm(instruction_set, row_count, width, class_count, min_leaf_rows):
    rng = np.random.default_rng(width)
    x = rng.normal(size=(1000, width)).round(1).astype(np.float32)
    y = np.digitize(x[:, 0] * x[:, -1] + rng.normal(size=1000), [0, 1])
    options = {
        "num_leaves": 8,
        "min_data_in_leaf": min_leaf_rows,
        "verbosity": -1,
        "num_threads": 1,
    }
    options |= {"objective": "multiclass", "num_class": 3} if class_count > 1 else {}
    booster = lightgbm.train(options, lightgbm.Dataset(x, y), 5)
    trees = Trees.from_text(booster.model_to_string())
    x = np.where(rng.random(x.shape) < 0.3, rng.choice(trees.thresholds.ravel(), x.shape), x)
    x[np.abs(x) < 1e-30] = 0  # as LightGBM reads them
    expected = booster.predict(x[:row_count], raw_score=True, num_threads=1).reshape(row_count, -1)
    np.testing.assert_allclose(trees(x[:row_count]), expected, atol=1e-5, equal_nan=False)


def draw_ramps(rng, count):
    low, width, origin = rng.random((3, count), np.float32)
    return Ramps(rng.integers(4, size=count), -low, width + 0.1, origin)


def evaluate_ramps(ramps, columns):
    low, high, origin = (x[:, None] for x in (ramps.low, ramps.high, ramps.origin))
    return (columns[ramps.column].clip(low, high) - origin) / (high - low)


@given(ROW_COUNTS, st.integers(0, 20), st.integers(0, 20), st.integers(1, 33))
def test_terms_match_formula(instruction_set, row_count, single_count, product_count, vector_count):
    rng = np.random.default_rng(row_count)
    terms = EffectTerms(
        draw_ramps(rng, single_count + product_count), draw_ramps(rng, product_count)
    )
    columns, first = (
        rng.standard_normal((4, 1003), np.float32)[:, 3:][:, :row_count],
        rng.random(row_count),
    )
    expected = np.vstack(
        [first, np.ones(row_count), columns[-1], evaluate_ramps(terms.first, columns)]
    )
    expected[3 + single_count :] *= evaluate_ramps(terms.second, columns)
    weights = rng.normal(size=(vector_count, len(expected)))
    tolerance = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": False}
    np.testing.assert_allclose(terms.build_design(columns, first), expected, **tolerance)
    np.testing.assert_allclose(
        terms.multiply_design(weights, columns, first), weights @ expected, **tolerance
    )


def test_terms_reject_column_out_of_range():
    with pytest.raises(ValueError, match="the terms read 4 columns"):
        draw_ramps(np.random.default_rng(0), 50)(np.zeros((3, 5), np.float32))


def run_reference_chain(model, target, uniforms, normals):
    """Each draw enumerates its choices, with the marginal likelihood of each computed afresh."""
    choices = [(j, slab) for slab, j in np.ndindex(model.log_slot.shape)]
    slots, option, states = [None] * normals.shape[1], 0, []

    def factorize(option, slots):
        terms, slabs = np.array([x for x in slots if x], int).reshape(-1, 2).T
        gram, variances = model.grams[option], model.slab_variances[slabs]
        factor = np.linalg.cholesky(gram[np.ix_(terms, terms)] + np.diag(1 / variances))
        return terms, slabs, factor, np.linalg.solve(factor, gram[terms, target])

    def compute_log_posterior(option, slots):
        terms, slabs, factor, whitened = factorize(option, slots)
        prior = (
            model.log_option[option]
            + model.log_size[len(terms)]
            + model.log_slot[slabs, terms].sum()
        )
        log_occam = -np.log(factor.diagonal() * model.slab_variances[slabs] ** 0.5).sum()
        return prior + log_occam + (whitened @ whitened - model.grams[option, target, target]) / 2

    def draw_state(states, uniform):
        logits = [compute_log_posterior(*state) for state in states]
        return states[np.searchsorted(special.softmax(logits).cumsum(), uniform)]

    for row, noise in zip(uniforms, normals, strict=True):
        for k in range(len(slots)):
            candidates = [(option, [*slots[:k], x, *slots[k + 1 :]]) for x in [*choices, None]]
            _, slots = draw_state(candidates, row[k])
        option, _ = draw_state([(k, slots) for k in range(len(model.grams))], row[-1])
        terms, _, factor, whitened = factorize(option, slots)
        identity, draw = np.eye(model.grams.shape[1]), whitened + noise[[bool(x) for x in slots]]
        residuals = (
            identity[target] - np.linalg.solve(factor.T, x) @ identity[terms]
            for x in (whitened, draw)
        )
        states.append((option, *residuals))
    return map(np.array, zip(*states, strict=True))


@pytest.mark.parametrize("term_count", [1, 8, 19])
def test_gibbs_chain_matches_enumeration(instruction_set, term_count):
    rng = np.random.default_rng(term_count)
    x = rng.normal(size=(40, term_count))
    x = np.c_[x, 0.5 * x[:, 0] - 0.4 * x[:, -1] + rng.normal(size=40)]
    grams = np.array([x[:40].T @ x[:40], x[:39].T @ x[:39]])
    log_slot = np.log(rng.dirichlet(np.ones(2 * term_count)), dtype=np.float32).reshape(2, -1)
    model = ChainModel(
        grams, np.array([0.3, 0]), log_slot, -np.arange(4.0) / 2, np.array([0.05, 0.5])
    )
    inputs = term_count, rng.random((12, 4), np.float32), rng.normal(size=(12, 3))
    for actual, expected in zip(
        model.run_chain(*inputs), run_reference_chain(model, *inputs), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-8, equal_nan=False)
