"""From a table to a decision in one call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from sklearn.base import clone

from lite_ext import evaluation
from lite_ext.analysis.deployment import DeployedPolicy, StudyRecord
from lite_ext.analysis.holdout import cross_fit_effects, require_overlap, require_splittable
from lite_ext.analysis.modifiers import find_decisive_columns
from lite_ext.analysis.questions import Questions
from lite_ext.analysis.result import Analysis
from lite_ext.analysis.roles import Roles, as_frame, list_names, resolve_propensity
from lite_ext.analysis.summary import Evidence, summarize
from lite_ext.data.columns import Label, as_numbers, as_table, encode_arms, require_columns
from lite_ext.data.doses import DoseSample
from lite_ext.data.drift import fit_histograms
from lite_ext.data.encoding import Encoding
from lite_ext.data.sample import Covariates, Sample
from lite_ext.estimators.arms import squeeze_effects
from lite_ext.estimators.base import ActionEffects
from lite_ext.estimators.lite import LITE
from lite_ext.estimators.lite_dose import LITEDose
from lite_ext.estimators.surrogate.encoder import SurrogateEncoder
from lite_ext.estimators.surrogate.trial import SurrogateCATE, Trial
from lite_ext.inference.diagnostics import diagnose_overlap, emit_warnings
from lite_ext.inference.missing import fill_missing, replace_outcome
from lite_ext.inference.population import combine_masks
from lite_ext.inference.study import Study
from lite_ext.inference.survival import apply_censoring
from lite_ext.policy.decision import choose_policy
from lite_ext.policy.keys import hash_row_ids
from lite_ext.policy.rule import Policy, Rule
from lite_ext.report.schema import Row, Summary, to_json_value
from lite_ext.utils.arrays import Floats
from lite_ext.utils.settings import make_rng
from lite_ext.utils.threads import run_concurrently, use_pool

# If the rows' own tie-break keys allocate less of the spend, their positions allocate the rest.
_MIN_KEYED_SPEND = 0.9


@use_pool()
def analyze(
    table: Any,
    *,
    outcome: Any,
    treatment: Any = None,
    dose: Any = None,
    covariates: Sequence[Any],
    control: Label | None = None,
    propensity: float | str | Mapping[Any, float | str] | None = None,
    weights: Any = None,
    clusters: Any = None,
    strata: Any = None,
    by: Any = None,
    took: Any = None,
    missing_outcomes: Literal["error", "weight"] = "error",
    event: Any = None,
    horizon: float | None = None,
    effect_modifiers: Sequence[Any] | None = None,
    row_id: Any = None,
    cost: float | str | Mapping[Any, float | str] | None = None,
    budget: float | None = None,
    higher_is_better: bool = True,
    history: Any = None,
    secondary: Sequence[Any] | None = None,
    estimator: Any = None,
    random_state: int | None = 0,
    device: str | None = None,
    title: str | None = None,
) -> Analysis:
    """Estimate the effects, test them on held-out rows, and decide whom to treat.

    Args:
        table: A pandas or Polars data frame, whose columns the other arguments name.
        outcome: One column, or a list of which the first decides the policy.
        treatment: The column of arms.
        dose: In place of `treatment`, a column of amounts. `cost` is then that of one unit, a
            `budget` without it is the total amount, and `estimator` is a `LITEDose`.
        covariates: The columns to adjust for, which must have been fixed before treatment.
        control: The control's label, unless the arms are 0..K-1 or booleans.
        propensity: Known probabilities of treatment: a number, a column's name, or either for
            each arm.
        weights: The column of sampling weights.
        clusters: The column that tells apart groups whose rows are not independent.
        strata: The column of the blocks within which the treatment was randomised. Each block's
            propensity is computed from its rows.
        by: Columns whose groups' effects to report. They too must have been fixed beforehand.
        took: The 0/1 column that says who took the treatment, if the arms only offered it.
        missing_outcomes: "weight" takes outcomes to be missing at random given the covariates and
            the arm, and adjusts for that. "error" refuses them.
        event: If the first outcome is a right-censored time, the column that is 1 where the event
            was observed and 0 where the time is censored.
        horizon: With `event`, the time up to which effects on the mean are measured.
        effect_modifiers: The covariates on which effects and decisions may depend. All covariates
            still adjust for confounding, but new rows need only these.
        row_id: The column that identifies a row. It decides which rows win a random assignment.
        cost: Of treating one row, in units of the outcome: a number, a column's name, or either
            for each arm.
        budget: The most to spend on the table's rows. Without `cost` it is how many rows may be
            treated or, below 1, their fraction.
        higher_is_better: False if the outcome is one to reduce.
        history: Past records with the covariates, the `secondary` outcomes and the outcome. With
            it the surrogate pipeline runs, and `table` may lack the outcome.
        secondary: The columns of the early outcomes, in both `table` and `history`.
        estimator: An unfitted `LITE` to use in place of the default or, with `history`, a
            `SurrogateEncoder`.
        random_state: The seed.
        device: Where to train, if not on the estimator's own device.
        title: The heading of the report.

    Returns:
        The model, the policy, the summary and the report.

    Raises:
        ValueError: A column is absent or invalid, two options conflict, or the arms don't overlap.
        TypeError: `table` is not a data frame, or `estimator` is of another class.
    """
    # Validate the table, and encode it once.
    frame = as_frame(table)
    outcomes, by = list_names(outcome, "outcome", frame), list_names(by, "by", frame)
    covariates = list_names(covariates, "covariates", frame)
    if effect_modifiers is not None:
        effect_modifiers = list_names(effect_modifiers, "effect_modifiers", frame)
    columns = outcomes, treatment, covariates, dose, weights, clusters, strata, took, by
    roles = Roles(*columns, missing_outcomes, effect_modifiers, row_id, event)
    horizon = getattr(estimator, "horizon", None) if horizon is None else horizon
    is_censored = event is not None or horizon is not None
    if is_censored and (dose is not None or history is not None):
        raise ValueError("event and horizon can't be used with a dose or with history")
    if (history is None) != (secondary is None):
        raise ValueError("the surrogate pipeline needs both history and secondary")
    require_columns(roles.names[history is not None :], frame)
    rng = make_rng(random_state)
    seed = random_state if isinstance(random_state, int) else int(rng.integers(2**31))
    settings: dict[str, Any] = {"random_state": seed} | ({"device": device} if device else {})
    X, named = frame[covariates], {"weights": weights, "clusters": clusters, "strata": strata}
    design = {role: frame.get(name) for role, name in named.items()}
    others = {name: roles.read_outcome(frame[name], X) for name in outcomes[1:]}
    uptake = None if took is None else roles.read_uptake(frame[took], X)

    rows: Sample | Trial
    if dose is not None:
        for name, value in ("control", control), ("propensity", propensity), ("history", history):
            if value is not None:
                raise ValueError(
                    f"{name} is for a treatment with arms, and can't be used with a dose"
                )
        model = _make_estimator(estimator, LITEDose, settings)
        rows = DoseSample.from_doses(X, frame[outcomes[0]], frame[dose], **design)
        rule = Rule.from_doses(rows.bands.knots, cost, higher_is_better, frame)
    else:
        arm, arms = frame[treatment], encode_arms(frame[treatment], control)[0]
        rule = Rule.from_arms(arms, cost, higher_is_better, frame)
        control = arms[0]
        design |= {"control": control, "propensity": resolve_propensity(propensity, frame, arms)}
        if history is None:
            model = _make_estimator(
                estimator, LITE, settings | {"control": control, "horizon": horizon}
            )
            if is_censored:  # A missing time is refused, with an error that doesn't advise weights.
                as_numbers(frame[outcomes[0]], "time")
            y = roles.read_outcome(frame[outcomes[0]], X)
            rows = replace_outcome(Sample.from_inputs(X, fill_missing(y), arm, **design), y, rng)
            if is_censored:
                rows = apply_censoring(rows, frame[outcomes[0]], frame.get(event), horizon, rng)
        else:
            secondary, history = list_names(secondary, "secondary", frame), as_frame(history)
            require_columns(secondary, frame)
            require_columns([outcomes[0], *secondary, *covariates], history, "the history")
            encoder = _make_estimator(estimator, SurrogateEncoder, settings)
            past = history[covariates], history[outcomes[0]], history[secondary]
            model = SurrogateCATE(
                encoder.fit(*past, history.get(clusters)), control=control, **settings
            )
            rows = model.make_trial(X, frame[secondary], arm, frame.get(outcomes[0]), **design)
    require_splittable(rows.sample if isinstance(rows, Trial) else rows, np.arange(len(X)))
    rule = replace(rule.set_budget(budget, len(X)), row_id=row_id)
    if row_id is not None:
        hash_row_ids(frame[row_id])  # An invalid ID is refused before the fit.

    # Fit the model, and predict each row again from the other rows.
    study = modelled = replace(model.fit_sample(rows), cost=rule.read_row_costs(frame))
    require_overlap(study)
    if effect_modifiers is not None and len(effect_modifiers) < len(covariates):
        X = as_table(frame[effect_modifiers])
        modifiers = Covariates.from_table(X, Encoding.fit(X), study.sample.y, study.arm)
        modelled = model.restrict_to_modifiers(study, modifiers)
    prediction, encoding = model.predict_all(X), model.features_.encoding
    predicted = rule.add_row_data(prediction.actions, frame, encoding)
    # From here on, the studies refuse to evaluate these in-sample predictions.
    study, modelled = (replace(x, fitted_effects=predicted.effects) for x in (study, modelled))
    (held_out, cross_fitted), drivers, questions = run_concurrently(
        lambda: cross_fit_effects(model, rows, modelled, predicted.effects),
        lambda: evaluation.drivers(modelled.take_population(), model.predict, random_state=seed),
        lambda: Questions(
            frame[by],
            None if uptake is None else _cross_fit_outcome(uptake, study, rng),
            {name: _cross_fit_outcome(y, study, rng) for name, y in others.items()},
        ),
    )

    # Decide, and compute every figure.
    emit_warnings(diagnostics := study.diagnose(), diagnose_overlap(study))
    # The model can't see which actions each block had, or the overlap on omitted covariates.
    if is_overlap_hidden := study.design.block is not None or len(covariates) > X.shape[1]:
        predicted = _restrict_to_study(predicted, study)
    policy = choose_policy(rule, study, predicted, cross_fitted, diagnostics)
    decisive_columns = find_decisive_columns(policy, model, modelled, drivers)
    policy = replace(policy, rule=replace(policy.rule, decisive_columns=decisive_columns))
    given: dict[str, Any] = {
        "control": control,
        "propensity": propensity,
        "cost": cost,
        "budget": budget,
    }
    given |= {"higher_is_better": higher_is_better, "estimator": estimator, "device": device}
    given |= {
        "horizon": horizon,
        "row_id": row_id,
        "effect_modifiers": effect_modifiers and str(effect_modifiers),
    }
    evidence = Evidence(
        columns=roles.labels,
        study=study,
        modelled=modelled,
        drivers=drivers,
        diagnostics=diagnostics,
        policy=policy,
        held_out=held_out,
        cross_fitted=cross_fitted,
        questions=questions,
        surrogate=_describe_surrogates(model, rows, study, secondary, history)
        if isinstance(rows, Trial)
        else None,
        seed=seed,
        settings=_format_settings(roles.labels | given),
        title=title,
    )
    summary = summarize(evidence)
    comparable = ~combine_masks(prediction.outside, len(X))
    if is_overlap_hidden:
        comparable &= study.comparable & study.has_overlap
    effects = squeeze_effects(prediction[0])
    deployed = DeployedPolicy(model, policy.rule, _describe_study(roles, policy, modelled, summary))
    results = model, effects, comparable, policy, study, held_out, questions
    return Analysis(*results, deployed, summary, frame)


def _describe_study(roles: Roles, policy: Policy, study: Study, summary: Summary) -> Any:
    columns = {
        role: getattr(roles, role)
        for role in ("covariates", "weights", "clusters", "strata", "event")
    }
    treatment, rule = roles.treatment if roles.dose is None else roles.dose, policy.rule
    gain, covariates = summary["policy"]["total_gain"], study.covariates
    path = rule.build_path(policy.predicted)
    keyed_spend = path.get_spend(replace(rule, duplicate_fraction=0.0).choose_actions(path)).sum()
    record = StudyRecord(
        columns=columns | {"outcome": roles.outcomes[0], "treatment": treatment},
        missing_outcomes=roles.missing_outcomes,
        promised={key: gain[key] and gain[key] / len(study) for key in ("estimate", "low", "high")},
        histograms=fit_histograms(covariates.table, covariates.features.encoding),
        has_coarse_keys=bool(keyed_spend < _MIN_KEYED_SPEND * policy.row_spend.sum()),
    )
    return to_json_value(record)


def _restrict_to_study(predicted: ActionEffects, study: Study) -> ActionEffects:
    if study.is_dose:
        return predicted._replace(supported=study.supported)
    known = False if predicted.lacks_overlap is None else predicted.lacks_overlap
    return predicted._replace(lacks_overlap=known | ~study.comparable)


def _cross_fit_outcome(y: Floats, study: Study, rng: np.random.Generator) -> Study:
    """The study of another outcome `y` of the same rows, with the same propensity."""
    sample = replace_outcome(study.sample, y, rng)
    return Study.cross_fit(sample, rng, propensity_fit=study.propensity_fit)


def _format_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """The settings that were given, each as one line of text."""
    return {
        name: "given for each row"
        if np.ndim(value) and len(value)
        else " ".join(str(value).split())
        for name, value in settings.items()
        if value is not None
    }


def _make_estimator(template: Any, kind: type, settings: dict[str, Any]) -> Any:
    if not (template is None or isinstance(template, kind)):
        raise TypeError(f"estimator must be a {kind.__name__}, not {type(template).__name__}")
    return (kind() if template is None else clone(template)).set_params(**settings)


def _describe_surrogates(
    model: SurrogateCATE, trial: Trial, study: Study, secondary: Any, history: Any
) -> Row:
    return {
        "secondary": list(map(str, secondary)),
        "history_rows": len(history),
        "rows_with_outcome": np.count_nonzero(trial.known),
        "explained_fraction": model.encoder_.index_.explained_fraction,
        "secondary_effects": model.estimate_secondary_effects(trial, study),
        "checks": [
            {"name": x.name, "passed": x.passed, "message": x.message} for x in model.checks_
        ],
    }
