"""The role of each of the user's columns in an analysis."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lite_ext.data import columns
from lite_ext.data.columns import Label
from lite_ext.data.sample import check_outcome
from lite_ext.policy.rule import index_by_arm
from lite_ext.utils.arrays import Floats

_MISSING_OUTCOME_POLICIES = ("error", "weight")


@dataclass(frozen=True)
class Roles:
    """The names of the columns, as `analyze` documents them."""

    outcomes: list[Any]  # the first decides the policy
    treatment: Any
    covariates: list[Any]
    dose: Any  # in place of the treatment
    weights: Any
    clusters: Any
    strata: Any
    took: Any
    by: list[Any]
    missing_outcomes: str
    effect_modifiers: list[Any] | None
    row_id: Any
    event: Any

    def __post_init__(self) -> None:
        if self.missing_outcomes not in _MISSING_OUTCOME_POLICIES:
            raise ValueError(
                f'missing_outcomes must be "error" or "weight", not {self.missing_outcomes!r}'
            )
        if (self.treatment is None) == (self.dose is None):
            raise ValueError(
                "give either treatment (a column of arms) or dose (a column of amounts)"
                + ", not both" * (self.dose is not None)
            )
        if self.dose is not None and (
            self.outcomes[1:] or self.took is not None or self.missing_outcomes != "error"
        ):
            raise ValueError(
                "several outcomes, took and missing_outcomes are for a treatment with arms, and "
                "can't be used with a dose"
            )
        if others := [x for x in self.effect_modifiers or () if x not in self.covariates]:
            raise ValueError(
                f"the effect modifier {others[0]!r} is not a covariate; add it to `covariates`, "
                "which must include every effect modifier"
            )
        seen: dict[Hashable, str] = {}
        for role, name in self._iter_columns():
            if name is None or not isinstance(name, Hashable):
                raise TypeError(f"{role} must be the name of one column")
            if {seen.setdefault(name, role), role} not in ({role}, {"clusters", "strata"}):
                raise ValueError(f"the column {name!r} is given as both {seen[name]} and {role}")
        if self.event is not None and self.event in self.covariates:
            raise ValueError(f"the event {self.event!r} is among the covariates; leave it out")
        for name in self.by:
            if seen.get(name) in ("outcome", "treatment", "dose", "took", "event"):
                raise ValueError(
                    f"the column {name!r} is given as both {seen[name]} and by; groups must have "
                    "been fixed before the treatment"
                )

    @property
    def names(self) -> list[Any]:
        """Every column that has a role, the first outcome first."""
        row_id = [self.row_id] * (self.row_id is not None)
        return [*(name for _, name in self._iter_columns()), *self.covariates, *self.by, *row_id]

    @property
    def labels(self) -> dict[str, str]:
        """The column of each role that has one, as text. Of the outcomes it is the first."""
        return {role: str(name) for role, name in reversed(list(self._iter_columns()))}

    def read_outcome(self, column: pd.Series, X: pd.DataFrame, role: str = "outcome") -> Floats:
        """One outcome, with NaN where it is missing and that is allowed."""
        columns.check_not_covariate(X, **{role: column})
        return check_outcome(column, role, allow_missing=self.missing_outcomes == "weight")

    def read_uptake(self, column: pd.Series, X: pd.DataFrame) -> Floats:
        """Whether each row took the treatment, as `read_outcome` gives an outcome."""
        values, subject = self.read_outcome(column, X, "uptake"), f"uptake {self.took!r}"
        other = ~(np.isin(values, (0, 1)) | np.isnan(values))
        example = f", such as {values[other.argmax()]:g}"
        columns.reject_rows(other, f"the {subject}", "neither 0 nor 1", example)
        if np.nanmin(values) == np.nanmax(values):
            raise ValueError(
                f"the {subject} is {np.nanmax(values):g} in every row; it must be 1 for those who "
                "took the treatment, in whichever arm, and 0 for the others"
            )
        return values

    def _iter_columns(self) -> Iterator[tuple[str, Any]]:
        yield from (("outcome", name) for name in self.outcomes or [None])
        yield ("treatment", self.treatment) if self.dose is None else ("dose", self.dose)
        for role in "weights", "clusters", "strata", "took", "event":
            if (name := getattr(self, role)) is not None:
                yield role, name


def list_names(given: Any, role: str, frame: pd.DataFrame) -> list[Any]:
    """One column's name or several, without repeats."""
    if not pd.api.types.is_list_like(given):
        return [] if given is None else [given]
    if isinstance(given, Sized) and len(given) == len(frame) > frame.shape[1]:
        raise TypeError(f"{role} must be the name of one column or a list of names, not values")
    return list(dict.fromkeys(given))


def resolve_propensity(
    given: float | str | Mapping[Any, float | str] | None,
    frame: pd.DataFrame,
    arms: tuple[Label, ...],
) -> Any:
    """One number or column is the probability of each treated arm; the control has the rest."""
    if given is None or np.ndim(given):  # type: ignore[arg-type]
        return given
    if not isinstance(given, Mapping):
        given = dict.fromkeys(arms[1:], given)
    by_code = {}
    for code, value in index_by_arm(given, arms, "propensity").items():
        if isinstance(value, str):
            columns.require_columns([value], frame)
            by_code[code] = columns.as_numbers(frame[value], "propensity")
        else:
            by_code[code] = np.asarray(value, dtype=np.float64)
    by_code.setdefault(0, 1 - np.asarray(sum(by_code.values())))
    stacked = np.column_stack(np.broadcast_arrays(*(by_code[code] for code in range(len(arms)))))
    return stacked[0] if len(stacked) == 1 else stacked


def as_frame(table: Any) -> pd.DataFrame:
    if isinstance(table, str | os.PathLike):
        raise TypeError(
            "the table must be a data frame; read the file first, or use `lite-ext fit`"
        )
    if not isinstance(table := columns.as_table(table), pd.DataFrame | np.ndarray):
        raise TypeError("the table must be a data frame; a sparse matrix has no named columns")
    return pd.DataFrame(table, copy=False)
