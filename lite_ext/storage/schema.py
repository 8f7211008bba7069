"""Format 3: the tag of each part of a model, and the keys of its state.

Tags and keys are the format, and the code's names are not. To move or rename a class, change its
path here. To rename a field, write "key:field". Only a change to the tags, to the keys or to their
meaning needs a new format version and a migration.
"""

from typing import NamedTuple


class Part(NamedTuple):
    path: str  # of the class, within lite_ext
    given: str  # keys that go to its constructor
    fitted: str = ""  # keys that are attributes of a fitted estimator
    tensors: str = ""  # those of `given` that are loaded onto the device


_NETWORK_SETTINGS = (
    "trunk head alpha scale sparsity tie weight_decay learning_rate batch_size max_steps patience "
    "validate_every"
)

PARTS = {
    # Estimators
    "lite": Part(
        "estimators.lite.LITE",
        f"control horizon preset n_members {_NETWORK_SETTINGS} device random_state",
        "arms_ features_ ensemble_ average_ choices_:candidate_results_ population_",
    ),
    "lite dose": Part(
        "estimators.lite_dose.LITEDose",
        "trunk head alpha scale max_steps device random_state",
        "features_ stage_ average_curve_ average_slope_ slope_weights_ reach_:dose_support_ "
        "binary_ population_",
    ),
    "surrogate encoder": Part(
        "estimators.surrogate.encoder.SurrogateEncoder",
        "hidden n_components secondary_weight sparsity n_members max_steps device random_state",
        "features_ index_ recipe_ kinds_ secondary_names_",
    ),
    "surrogate cate": Part(
        "estimators.surrogate.trial.SurrogateCATE",
        "encoder final_stage control device random_state",
        "arms_ features_ trial_features_ encoder_ missed_ ridge_ stage_ average_ index_variance_ "
        "checks_ population_",
    ),
    # Features
    "encoding": Part(
        "data.encoding.Encoding", "names numeric fill flagged dates categories is_sparse"
    ),
    "category": Part("data.encoding.Category", "column levels rare_share:rare_fraction"),
    "features": Part(
        "data.scaling.Features",
        "encoding common placeholders asinh centre spread rare rare_size scaled",
    ),
    "placeholders": Part("data.placeholders.Placeholders", "columns values medians"),
    "asinh": Part("data.asinh.Asinh", "columns anchor knee"),
    "support": Part("data.support.Support", "low high missing_share:missing_fraction"),
    "plain basis": Part("nn.input_bases.PlainBasis", "width"),
    "ramp basis": Part("nn.input_bases.RampBasis", "width sources knots"),
    "topic basis": Part(
        "nn.input_bases.TopicBasis", "width n_common common_scale rarity directions centre"
    ),
    # Inference
    "estimates": Part(
        "inference.estimates.Estimates", "estimate standard_error degrees_of_freedom"
    ),
    "population": Part("inference.population.Population", "features support propensity overlap"),
    "propensity": Part("inference.propensity.PropensityModel", "folds mix intercept floor"),
    "overlap": Part(
        "inference.propensity.Overlap", "least:min_propensity most_variance:max_variance"
    ),
    "learners": Part("inference.learners.Learners", "terms constant plain curved trees unit"),
    "terms": Part("inference.terms.NuisanceTerms", "columns pairs pivots curved knots"),
    "effect stage": Part(
        "inference.effect_stage.arms.EffectStage", "regressions arm_shares:arm_weights"
    ),
    "effect regression": Part(
        "inference.effect_stage.regression.EffectRegression",
        "columns terms unit baseline_centre baseline_unit coefficients directions other_variance",
    ),
    "effect mixture": Part(
        "inference.effect_stage.mixture.EffectMixture",
        "additive multiplicative tail tail_variance shift",
    ),
    "multiplicative effect": Part(
        "inference.effect_stage.mixture.Multiplicative", "regression log_scale weight"
    ),
    "effect terms": Part("inference.ramps.EffectTerms", "first second"),
    "effect ramps": Part("inference.ramps.Ramps", "column low high origin"),
    # LITE
    "choice": Part("estimators.lite.CandidateResult", "recipe:config steps held_out_loss share"),
    "recipe": Part("estimators.candidates.NetworkConfig", f"{_NETWORK_SETTINGS} view growth"),
    "ensemble": Part("estimators.ensemble.Ensemble", "blend stage binary"),
    "blend": Part("estimators.ensemble.Blend", "candidates shares"),
    "shrinkage": Part(
        "estimators.shrinkage.Shrinkage",
        "columns trend mean curve_factor factor arm_shares:arm_weights noise",
    ),
    "networks": Part(
        "estimators.networks.Networks", "basis network weights centre unit", tensors="weights"
    ),
    "effect network": Part("nn.effect_network.EffectNetwork", "trunk heads link"),
    "link": Part("nn.effect_network.Link", "kind ceiling rate centre unit"),
    "dense layers": Part("nn.dense.DenseStack", "widths ending copies"),
    # Doses
    "bands": Part("data.doses.Bands", "knots low high"),
    "reach": Part("inference.dose_curve.DoseSupport", "knots shares:band_fractions below above"),
    "average curve": Part(
        "inference.dose_curve.AverageCurve", "bands at_knots correlation reached:supported_fraction"
    ),
    "dose stage": Part(
        "estimators.dose_stage.DoseStage",
        "blend shapes regressions level share level_variance offset",
    ),
    "dose shapes": Part("estimators.dose_stage.Shapes", "typical curves duals"),
    # The surrogate pipeline
    "encoder recipe": Part(
        "estimators.surrogate.encoder.EncoderConfig",
        "hidden n_components secondary_weight sparsity",
    ),
    "surrogate index": Part(
        "estimators.surrogate.index.SurrogateIndex",
        "members centre spread binary origin components correction covariance limits "
        "explained_fraction",
    ),
    "encoder members": Part(
        "estimators.surrogate.index.Members", "network weights gain shift", tensors="weights"
    ),
    "surrogate network": Part(
        "nn.surrogate_network.SurrogateNetwork",
        "trunk decoder head likelihoods secondary_weight sparsity weight_decay",
    ),
    "likelihoods": Part(
        "nn.surrogate_network.Likelihoods", "binary count offset", tensors="binary count offset"
    ),
    "ridge stage": Part(
        "estimators.surrogate.final_stage.RidgeStage", "coefficients effect_covariance"
    ),
    "check": Part("inference.diagnostics.Diagnostic", "name severity title message values"),
}


def parse_keys(keys: str) -> dict[str, str]:
    """The attribute behind each key."""
    return {key.partition(":")[0]: key.rpartition(":")[2] for key in keys.split()}
