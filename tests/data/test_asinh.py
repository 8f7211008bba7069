import numpy as np
import pytest

from lite_ext.data.asinh import Asinh
from lite_ext.data.scaling import Features

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal(2000)


@pytest.mark.parametrize("column", [np.exp(2 * NORMAL), -np.exp(2 * NORMAL), np.sinh(3 * NORMAL)])
@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-6, 0), (1e6, 1e9)])
def test_features_normalize_heavy_tails(column, unit, origin):
    table = origin + unit * column[:, None]
    feature = Features.fit(table).transform(table)[:, 0]
    assert abs(np.corrcoef(feature, NORMAL)[0, 1]) > 0.97


def test_asinh_leaves_light_tailed_columns_unchanged():
    table = np.column_stack([NORMAL, RNG.random(2000), NORMAL > 2, 0 * NORMAL, NORMAL.round()])
    assert (Asinh.fit(table)(table) == table).all()


def test_remove_scaling_keeps_original_values():
    table = np.exp(2 * NORMAL[:, None]).astype(np.float32)
    assert (Features.fit(table).remove_scaling().transform(table) == table).all()
