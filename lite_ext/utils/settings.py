"""Validation of the hyperparameters that the estimators share."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

_MIN_LAYER_COUNTS = {"trunk": 1, "head": 0, "hidden": 0}
_INTEGERS = {"n_members", "n_components", "batch_size", "max_steps", "patience", "validate_every"}
_NON_NEGATIVE = {"alpha", "sparsity", "tie", "weight_decay", "secondary_weight"}


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a Generator from a seed, None, a Generator or a RandomState."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        message = f"random_state must be a non-negative integer or None, not {random_state!r}"
        raise ValueError(message) from error


def collect_settings(model: Any, names: Iterable[str]) -> dict[str, Any]:
    """Validate and return the attributes of `model` in `names` that are not None."""
    settings = {name: value for name in names if (value := getattr(model, name, None)) is not None}
    for name, value in settings.items():
        if name not in _MIN_LAYER_COUNTS:
            _check_number(name, value, name in _INTEGERS, name in _NON_NEGATIVE)
            continue
        if np.ndim(value) != 1 or len(value) < _MIN_LAYER_COUNTS[name]:
            raise ValueError(f"{name} must list layer widths, as in (64, 64), not {value!r}")
        for width in value:
            _check_number(f"each width in {name}", width, is_integer=True, allow_zero=False)
        settings[name] = tuple(map(int, value))
    return settings


def _check_number(name: str, value: Any, is_integer: bool, allow_zero: bool) -> None:
    is_number = isinstance(value, Integral if is_integer else Real) and not isinstance(value, bool)
    if not (is_number and (0 < value < math.inf or (allow_zero and value == 0))):
        sign = "non-negative" if allow_zero else "positive"
        type_name = "integer" if is_integer else "number"
        raise ValueError(f"{name} must be a {sign} {type_name}, not {value!r}")
