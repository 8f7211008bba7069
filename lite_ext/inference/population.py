"""The support of a model's training rows, outside which new rows are extrapolated."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from lite_ext.data.columns import Table
from lite_ext.data.scaling import Features
from lite_ext.data.support import Support
from lite_ext.inference.propensity import Overlap, PropensityModel
from lite_ext.inference.study import Study
from lite_ext.utils.arrays import Mask, Matrix

NO_OVERLAP = -1  # in place of a column, as the reason why a row is extrapolated


@dataclass(frozen=True, eq=False)
class Population:
    features: Features
    support: Support
    propensity: PropensityModel
    overlap: Overlap

    @classmethod
    def from_study(cls, study: Study) -> Self:
        features, overlap = study.covariates.features, study.propensity_fit.overlap
        if study.strata.determining_columns:
            overlap = Overlap(overlap.min_propensity, 0.0)
        support = Support.fit(study.covariates.table, features)
        return cls(features, support, study.propensity_fit.model, overlap)

    def find_outside_rows(
        self, table: Table, matrix: Matrix, changed: Container[int]
    ) -> dict[int, Mask]:
        """The extrapolated rows of an aligned table, by the column that is the cause.

        `changed` is what `Support.find_changed_columns` found in all the rows, of which these may
        be a part.
        """
        found = self.support.find_outside_rows(table, self.features, changed)
        lacks_overlap = ~self.overlap.is_comparable(self.propensity(matrix))
        return found | ({NO_OVERLAP: lacks_overlap} if lacks_overlap.any() else {})


def combine_masks(outside: Mapping[int, Mask], n_rows: int) -> Mask:
    """The rows that are extrapolated for any of these causes."""
    return np.asarray(np.any([np.zeros(n_rows, bool), *outside.values()], axis=0))
