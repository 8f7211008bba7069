"""The second stage: a Bayesian regression of the treatment effect on out-of-fold residuals.

An outcome model is selected by its outcome error, which is insensitive to a small effect.
Partialling out the expected outcome and treatment isolates the effect (Robinson 1988; Nie and Wager
2021):

    y - E[y | x] = (t - E[t | x]) * effect(x) + noise

`EffectMixture` fits that equation for one treatment, either an arm or a dose. `EffectStage` holds
one mixture per treated arm. `priors.EffectPriors` holds the hyperparameters.
"""

from lite_ext.inference.effect_stage.arms import EffectStage
from lite_ext.inference.effect_stage.mixture import EffectMixture
from lite_ext.inference.effect_stage.regression import ERROR_TO_ENSEMBLE_VARIANCE
from lite_ext.inference.effect_stage.residuals import Residuals

__all__ = ["ERROR_TO_ENSEMBLE_VARIANCE", "EffectMixture", "EffectStage", "Residuals"]
