"""The covariates on which a decision depends."""

from typing import Any

import numpy as np
import pandas as pd

from lite_ext import evaluation
from lite_ext.inference.propensity import is_overlap_poor
from lite_ext.inference.study import Study
from lite_ext.policy.rule import Policy
from lite_ext.utils.arrays import Floats

_MIN_IMPORTANCE = 0.02  # A column with a smaller share of the variation changes few decisions.


def find_decisive_columns(
    policy: Policy, model: Any, study: Study, drivers: pd.DataFrame
) -> tuple[int, ...]:
    """The indices of the covariates that drive the effects, or the actions that a row may get.

    A new row is undecided only if one of these is blank or unlike the study's.
    """

    def predict_support(X: Any) -> Floats:
        actions = model.predict_all(X, changed=set()).actions
        support = np.zeros((len(actions.effects), len(study.estimands)))
        if actions.lacks_overlap is not None:
            support += actions.lacks_overlap[:, None]
        support += (actions.supported * np.arange(len(study.actions))).sum(-1, keepdims=True)
        return support

    frames = [drivers] * policy.rule.targeted
    supported = study.supported
    is_typical = (supported == (supported.mean(axis=0) > 0.5)).all(axis=1)
    if policy.rule.without_overlap == "bound" or is_overlap_poor(is_typical):
        frames.append(evaluation.drivers(study, predict_support))
    names = {name for x in frames for name in x["covariate"][x["share"] >= _MIN_IMPORTANCE]}
    return tuple(j for j, name in enumerate(study.covariates.features.names) if name in names)
