"""The title and the message of each diagnostic, from its name, its severity and its values."""

import string
from collections.abc import Mapping
from typing import Any

from lite_ext.data.columns import format_values

_NAME_CLUSTERS = "name the column that identifies them as `clusters`."
_UNTESTED = "That can't be checked until the trial has long-term outcomes."
_CORRECTED = "The estimates allow for that: they use the trial's own outcomes."

# Format strings. The specifications "list", "numbers" and "codes" are those of `_Formatter`.
# {where} lists influential rows, and gives the headline estimate without them.
_TEMPLATES = {
    ("not_random", "critical"): (
        "The arms don't look random",
        "The arms are said to be random, yet {columns:list} can predict the arm. Either they were "
        "randomised within blocks at different rates (name the blocks as `strata`), whole groups "
        "of rows got one arm (name them as `clusters`), a covariate was measured after the "
        "treatment, or the propensity is wrong. Until that is settled, no finding is confirmed and "
        "the intervals may be far too narrow.",
    ),
    ("determined_arm", "warning"): (
        "Poor overlap",
        "Rows with the same {columns:list} nearly always got the same arm. If whole groups got one "
        f"arm, such as schools or people with several rows, {_NAME_CLUSTERS}",
    ),
    ("panel", "warning"): (
        "Poor overlap",
        "Rows with the same {columns:list} change their arm only between periods that can't be "
        "compared, as in a before/after panel. Analyse the changes instead (difference "
        "in differences): make one row for each unit, whose treatment is whether it was ever "
        "treated, and whose outcome is its mean after the start less its mean before. In pandas: "
        "`table[after].groupby(unit).y.mean() - table[~after].groupby(unit).y.mean()`.",
    ),
    ("mediator", "warning"): (
        "A covariate was probably measured after the treatment",
        "{columns:list} varies among the treated rows, but never in the control. If the treatment "
        "affects it, adjusting for it biases every estimate: remove it from the covariates.",
    ),
    ("overlap", "warning"): (
        "Poor overlap",
        "{count:,} of {rows:,} rows ({fraction:.0%}) had a probability near zero of one of the "
        "arms, so their effects are extrapolated from other rows.",
    ),
    ("dose_overlap", "warning"): (
        "Poor overlap",
        "{count:,} of {rows:,} rows had a probability near zero of half or more of the doses, so "
        "their curves are extrapolated there.",
    ),
    ("uneven_follow_up", "warning"): (
        "More outcomes are missing in one arm than in another",
        "{fractions[0]:.1%} are missing in the arm {arms[0]!r}, but {fractions[1]:.1%} in the arm "
        "{arms[1]!r}. Weighting corrects for what the covariates say about who is missing. If the "
        "outcome itself had a part in that, the effect is biased, even in a randomised trial.",
    ),
    ("poor_follow_up", "warning"): (
        "Some kinds of rows are hardly ever observed",
        "{count:,} of {rows:,} rows had a probability near zero of a known outcome. Theirs is "
        "extrapolated from other rows, and the intervals don't allow for that.",
    ),
    ("outliers", "warning"): (
        "A few extreme outcomes influence the result",
        "An outcome of {outcomes:numbers} lies far from all others {where}",
    ),
    ("heavy_weights", "warning"): (
        "A few weights influence the result",
        "{fraction:.0%} of all weight lies {where}",
    ),
    ("extreme_doses", "warning"): (
        "A few doses are extreme",
        "A dose lies far from all others, and counts as the nearest of those, {where}",
    ),
    ("nearly_determined", "warning"): (
        "The covariates nearly determine the dose",
        "They explain {explained:.0%} of its variance. If a fixed rule set the dose, the rest is "
        "only the models' error, and no figure here can be trusted.",
    ),
    ("repeated_units", "warning"): (
        "Some rows are repeats",
        "Rows with identical covariates share their arm far more often than chance allows, so the "
        "{rows:,} rows count as {clusters:,} clusters. If they are repeats, " + _NAME_CLUSTERS,
    ),
    ("placeholders", "warning"): (
        "A number stands for missing",
        "{values:codes} lies apart from the other values and looks like a code, so it was read as "
        "missing. The estimates don't use it as a number.",
    ),
    ("strata", "note"): (
        "Compared within levels",
        "Rows were compared with others of the same {columns:list}, since the models could not "
        "learn every level. The effect in a level whose rows all got one arm is extrapolated.",
    ),
    ("idle", "note"): (
        "An uninformative category was left out",
        "The many levels of {columns:list} show no association with the arm, the outcome or the "
        "effect, so the models don't read them.",
    ),
}
# The surrogate pipeline's checks have their names as titles.
_CHECK_MESSAGES = {
    ("overlap", "passed"): "Nearly every row had a sufficient probability of each arm.",
    ("follow-up", "passed"): "The long-term outcome is known for rows of every kind.",
    (
        "follow-up",
        "warning",
    ): "{count:,} of {rows:,} rows had a probability near zero of a known long-term "
    "outcome, so theirs is extrapolated from the index and from other rows.",
    ("range", "passed"): "The trial's rows lie within the range of the history.",
    (
        "range",
        "warning",
    ): "{fraction:.0%} of the trial's rows have covariates or secondary outcomes "
    "beyond any in the history, so their long-term outcome is extrapolated.",
    ("sufficiency", "passed"): "No covariate predicts the trial's outcomes beyond the encoder.",
    ("sufficiency", "warning"): "Some covariates predict the trial's outcomes beyond the encoder, "
    "so the effect model uses them too: {columns:list}.",
    ("surrogacy", "note"): "The result assumes that the treatment changes the long-term outcome "
    f"only through the secondary outcomes. {_UNTESTED}",
    ("surrogacy", "passed"): "The long-term effect agrees with the one that the secondary outcomes "
    "predict.",
    (
        "surrogacy",
        "warning",
    ): "The treatment moves the long-term outcome by {bias:+.3g} beyond what "
    f"the secondary outcomes predict. {_CORRECTED}",
    (
        "comparability",
        "note",
    ): "The result assumes that the secondary outcomes lead to the long-term "
    f"one as they did in the history. {_UNTESTED}",
    ("comparability", "passed"): "The history predicts the control arm's outcome well.",
    ("comparability", "warning"): "The control arm's long-term outcome differs by {bias:+.3g} from "
    f"what the history predicts. {_CORRECTED}",
}


class _Formatter(string.Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        match format_spec:
            case "list":
                return format_values(value)
            case "numbers":
                return ", ".join(f"{number:,.6g}" for number in value)
            case "codes":
                return ", ".join(f"{x['value']:.0f} in {x['covariate']!r}" for x in value[:8])
        return format(value, format_spec)


def describe_diagnostic(name: str, severity: str, values: Mapping[str, Any]) -> tuple[str, str]:
    title, template = _TEMPLATES.get((name, severity)) or (name, _CHECK_MESSAGES[name, severity])
    where = _describe_rows(values) if "{where}" in template else ""
    return title, _Formatter().format(template, where=where, **values)


def _describe_rows(values: Mapping[str, Any]) -> str:
    count, listed = values["count"], ", ".join(map(str, values["rows"][:5]))
    rows, pronoun = (f"{count:,} rows", "them") if count > 1 else ("one row", "it")
    more = f" and {count - 5:,} more" * (count > 5)
    text = f"in {rows} (counted from 0: {listed}{more}). No row was dropped."
    for estimand in "effect", "slope":
        if without := values.get(f"average_{estimand}_without"):
            estimates = ["{estimate:+.3g} ({low:+.3g} to {high:+.3g})".format(**x) for x in without]
            text += f" Without {pronoun}, the average {estimand} is {' and '.join(estimates[:3])}"
            text += " and so on." if estimates[3:] else "."
    return text
