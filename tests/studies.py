"""Small simulated tables, and helpers that analyse them or build a `Study` without fitting."""

from dataclasses import replace

import numpy as np
import pandas as pd

from lite_ext import LITE, analyze
from lite_ext.data.design import Design
from lite_ext.data.sample import Covariates, Sample
from lite_ext.data.scaling import Features
from lite_ext.datasets import simulate
from lite_ext.inference.propensity import Overlap, PropensityFit
from lite_ext.inference.study import Study

COVARIATES = [f"x{j}" for j in range(5)]


def simulate_table(n_rows=1500, **settings):
    data = simulate(n_rows, n_columns=len(COVARIATES), **settings)
    return pd.DataFrame(data.X, columns=COVARIATES).assign(y=data.y, arm=data.treatment)


def run_analysis(table, **options):
    defaults = {"outcome": "y", "treatment": "arm", "covariates": COVARIATES}
    return analyze(table, **defaults | options)


def run_quick_analysis(table, **options):
    return run_analysis(table, **{"estimator": LITE(n_members=4, max_steps=100)} | options)


def make_study(y, arm, outcomes, propensity, weight=None, cluster=None):
    """Build a `Study` without covariates from the nuisance estimates `outcomes`, `propensity`."""
    n_rows, n_arms = np.shape(outcomes)
    table = np.empty((n_rows, 0))
    covariates = Covariates(table, np.zeros((n_rows, 1), np.float32), Features.fit(table))
    design = Design(n_rows, None if weight is None else weight / weight.mean(), cluster)
    sample = Sample(covariates, np.asarray(y, float), tuple(range(n_arms)), arm, design, None)
    propensity = np.broadcast_to(propensity, (n_rows, n_arms))
    propensity_fit = PropensityFit(propensity, None, Overlap.fit(propensity, known=False))
    return Study(sample, propensity_fit, outcomes, outcomes)


def replace_propensity(study, propensity):
    return replace(study, propensity_fit=replace(study.propensity_fit, propensity=propensity))
