"""From the options of `fit` and `surrogate` to the arguments of `analyze`."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import pandas as pd

from lite_ext.analysis.deployment import DeployedPolicy
from lite_ext.cli.options import StudyOptions
from lite_ext.cli.terminal import print_sanitized, show_row_progress
from lite_ext.data.column_types import infer_kind_from_dtype
from lite_ext.data.columns import Kind, format_values, normalize_label, reject_rows
from lite_ext.io.cells import MISSING_MARKERS, ExpectedColumnType
from lite_ext.io.reading import FileFormat, TableFile
from lite_ext.policy.rule import Rule

_PER_ARM = re.compile(r"(.+?)=([^,=]+)(?:,|$)")
_UNTREATED = re.compile(
    r"(no|not|none|control|placebo|untreated|usual|standard|hold.?out|baseline)\b", re.IGNORECASE
)


@dataclass(frozen=True, kw_only=True)
class Request(StudyOptions):
    """The arguments of either command as typed; `--help` explains them."""

    data: Path
    treatment: str | None = None
    dose: str | None = None
    history: Path | None = None
    secondary: list[str] | None = None

    def __post_init__(self) -> None:
        if (self.treatment is None) == (self.dose is None):
            raise ValueError(
                "give either --treatment (a column of arms) or --dose (a column of amounts)"
                + ", not both" * (self.dose is not None)
            )
        if any(names.strip(", ") for names in self.covariates or []) == (self.all_but is not None):
            raise ValueError(
                "choose the covariates with either --covariates A,B,C or --all-but A,B; "
                "they must have been known before the treatment"
            )

    @property
    def treatment_column(self) -> str:
        """The column of what each row got."""
        return self.treatment or self.dose or ""

    def open(self, path: Path) -> TableFile:
        names = ",".join([*(self.covariates or self.all_but or []), *(self.secondary or [])])
        expected = [*self.outcome, self.treatment_column, *re.split(r",|\.\.", names)]
        file_format = FileFormat(self.encoding, self.decimal, self.date_format, self.sheet)
        return TableFile(path, expected, file_format, skip_blank_rows=True)

    def read(self, file: TableFile) -> dict[str, Any]:
        """The arguments of `analyze`, with the tables that they name."""
        past = self.open(self.history) if self.history else None
        outcome, treatment = (past or file).name(self.outcome[0]), file.name(self.treatment_column)
        others = [file.name(name) for name in self.outcome[1:]]
        secondary, by = _select_columns(file, self.secondary), _select_columns(file, self.by)
        took, event = (name and file.name(name) for name in (self.took, self.event))
        propensity = parse_per_arm(self.propensity, "--propensity")
        probabilities = propensity.values() if isinstance(propensity, dict) else [propensity]
        measured = [outcome, *others, *secondary]
        measured += [name for name in [took, event, *probabilities] if isinstance(name, str)]
        given = self.weights, self.clusters, self.strata
        weights, clusters, strata = (name and file.name(name) for name in given)
        design: dict[str, ExpectedColumnType] = {weights: "number"} if weights else {}
        design |= dict.fromkeys(filter(None, (clusters, strata)), "category")

        row_id, cost = self.row_id and file.name(self.row_id), parse_per_arm(self.cost, "--cost")
        costs = cost.values() if isinstance(cost, dict) else [cost]
        design |= {name: "number" for name in costs if isinstance(name, str)}
        design |= {row_id: "category"} if row_id else {}
        if self.all_but is None:
            covariates = _select_columns(file, self.covariates)
        else:
            excluded = _select_columns(file, self.all_but, unless_in=past or ())
            covariates = _list_other_columns(file, past, [treatment, *measured, *design, *excluded])
        kinds: dict[str, ExpectedColumnType] = {
            **dict.fromkeys([*covariates, *by]),
            **design,
            treatment: "arms" if self.dose is None else "number",
        }
        kinds.update(dict.fromkeys(_select_columns(file, self.categorical), "category"))
        kinds.update(dict.fromkeys(measured, "outcome"))

        arguments: dict[str, Any] = {}
        if past:
            shared = {name: kinds[name] for name in [*covariates, *secondary, outcome]}
            shared |= {clusters: "category"} if clusters and clusters in past else {}
            arguments = {"history": _read_table(past, shared, covariates), "secondary": secondary}
            kinds.update({name: _get_kind(arguments["history"][name]) for name in covariates})
            if outcome not in file:
                del kinds[outcome]
        table = _read_table(file, kinds, covariates)
        control = _resolve_control(file.codes(treatment), table[treatment], self.control)
        _reject_missing_arms(table[treatment], control)
        _print_covariates(table, covariates)
        return arguments | {
            "table": table,
            "outcome": [outcome, *others],
            "treatment" if self.dose is None else "dose": treatment,
            "covariates": covariates,
            "control": control,
            "propensity": propensity,
            "weights": weights,
            "clusters": clusters,
            "strata": strata,
            "by": by,
            "took": took,
            "event": event,
            "horizon": self.horizon,
            "missing_outcomes": self.missing_outcomes,
            "effect_modifiers": self.effect_modifiers
            and _select_columns(file, self.effect_modifiers),
            "row_id": row_id,
            "cost": cost,
            "budget": self.budget,
            "higher_is_better": not self.lower_is_better,
            "random_state": self.seed,
            "device": self.device,
            "title": self.title,
        }


def list_policy_columns(rule: Rule) -> dict[str, ExpectedColumnType]:
    """The columns that `rule` reads beside the covariates."""
    kinds: dict[str, ExpectedColumnType] = {
        name: "number" for name in rule.cost_columns or () if name
    }
    return kinds | (
        {rule.row_id: "category"} if rule.row_id and rule.budget_per_row is not None else {}
    )


def read_later_study(
    policy: DeployedPolicy, path: Path, options: list[str] | None, file_format: FileFormat
) -> tuple[pd.DataFrame, Any]:
    """The arguments of `policy.evaluate`. `options` are those of --propensity."""
    encoding, propensity = policy.model.features_.encoding, parse_per_arm(options, "--propensity")
    columns = policy.record["columns"] if policy.record else {}
    file = TableFile(path, encoding.names or (), file_format, skip_blank_rows=True)
    optional: dict[Any, ExpectedColumnType] = dict.fromkeys(columns.get("covariates", ()))
    optional |= {columns.get(role): "category" for role in ("clusters", "strata")}
    optional[columns.get("weights")] = "number"
    kinds = {name: kind for name, kind in optional.items() if name and name in file}
    kinds |= list_policy_columns(policy.rule) | dict(
        zip(encoding.names or (), encoding.kinds, strict=True)
    )
    probabilities = propensity.values() if isinstance(propensity, dict) else [propensity]
    kinds |= {name: "number" for name in probabilities if isinstance(name, str)}
    if columns:
        kinds |= dict.fromkeys(filter(None, [columns["outcome"], columns.get("event")]), "outcome")
        kinds[columns["treatment"]] = "number" if policy.rule.is_dose else "arms"
    return _read_table(file, kinds, []), propensity


def _select_columns(
    file: TableFile, options: list[str] | None, unless_in: Container[str] = ()
) -> list[str]:
    """The columns that options such as "a,b" and "c..f" name, as the file spells them.

    A name that the file lacks is an error, unless it is in `unless_in`.
    """
    names = []
    for option in options or []:
        for part in filter(str.strip, [option] if option in file else option.split(",")):
            first, is_run, last = part.partition("..")
            if is_run and part not in file:
                start, stop = sorted(map(file.get_position, (first, last)))
                names += file.columns[start : stop + 1]
            elif part in file or part not in unless_in:
                names.append(file.name(part))
    return list(dict.fromkeys(names))


def _list_other_columns(file: TableFile, past: TableFile | None, taken: list[str]) -> list[str]:
    """The remaining columns, apart from the row numbers that pandas and R save without a name."""
    excluded = {file.name(name) for name in taken if name in file}
    return [
        name
        for name in file.columns
        if name not in excluded
        and not re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name)
        and (past is None or name in past)
    ]


def _resolve_control(
    codes: Mapping[str, float], treatment: pd.Series, control: str | None
) -> str | None:
    """With value labels, the control may be given by its code, and codes 0, 1, ... need none."""
    if _get_kind(treatment) != "category" or control in codes:
        return control
    labels = {normalize_label(code): label for label, code in codes.items()}
    if control is None and set(labels) == set(map(str, range(len(labels)))):
        # pandas numbers labels alphabetically, so 0 is not trusted against a name like "No mail".
        untreated = [code for code, label in labels.items() if _UNTREATED.match(label)]
        return labels.get("0") if "0" in untreated or not untreated else None
    return labels.get(control, control) if control else None


def _reject_missing_arms(treatment: pd.Series, control: str | None) -> None:
    if _get_kind(treatment) == "category":
        absent = set(MISSING_MARKERS) - {"none", (control or "").lower()}  # these do name an arm
        labels = [x for x in treatment.cat.categories if str(x).strip().lower() in absent]
        subject = f"the treatment {treatment.name!r}"
        reject_rows(treatment.isin(labels).to_numpy(), subject, "missing")


def parse_per_arm(options: list[str] | None, flag: str) -> Any:
    """One value, or a mapping from options such as "a=1,b=2". Values are numbers where possible."""
    if not options:
        return None
    if len(options) == 1 and "=" not in options[0]:
        return _parse_number_or_name(options[0])
    if any(_PER_ARM.sub("", option) for option in options):
        raise ValueError(
            f"{flag} takes one value, or ARM=VALUE for each arm, not {format_values(options)}"
        )
    return {
        arm: _parse_number_or_name(x) for option in options for arm, x in _PER_ARM.findall(option)
    }


def _parse_number_or_name(text: str) -> float | str:
    with suppress(ValueError, ArithmeticError):
        return float(Fraction(text))
    return text


def _read_table(
    file: TableFile, kinds: dict[str, ExpectedColumnType], covariates: list[str]
) -> pd.DataFrame:
    with show_row_progress("Reading") as progress:
        return file.read(kinds, covariates, progress)


def _get_kind(column: pd.Series) -> Kind:
    return infer_kind_from_dtype(column) or "category"


def _print_covariates(table: pd.DataFrame, covariates: list[str]) -> None:
    """Show how the covariates were understood, so that a surprise is seen before the results."""
    print_sanitized(f"Read {len(table):,} rows.")
    kinds = {name: _get_kind(table[name]) for name in covariates}
    for kind, title in (("number", "numbers"), ("category", "categories"), ("date", "dates")):
        if names := [name for name in covariates if kinds[name] == kind]:
            print_sanitized(f"  Covariates as {title}: {format_values(names, 8)}")
