"""Who benefits from a treatment, by how much, and how sure that is.

Names load on first use, so that importing the package and `lite-ext --help` are quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lite_ext import datasets, evaluation, reference
    from lite_ext.analysis.deployment import load_policy
    from lite_ext.analysis.pipeline import analyze
    from lite_ext.estimators.lite import LITE
    from lite_ext.estimators.lite_dose import LITEDose
    from lite_ext.estimators.surrogate.encoder import SurrogateEncoder
    from lite_ext.estimators.surrogate.trial import SurrogateCATE
    from lite_ext.inference.diagnostics import OverlapWarning
    from lite_ext.ops.penalty import laplacian_penalty
    from lite_ext.storage import load

__all__ = [
    "LITE",
    "LITEDose",
    "OverlapWarning",
    "SurrogateCATE",
    "SurrogateEncoder",
    "analyze",
    "datasets",
    "evaluation",
    "laplacian_penalty",
    "load",
    "load_policy",
    "reference",
]

_MODULES = {
    "LITE": "estimators.lite",
    "LITEDose": "estimators.lite_dose",
    "OverlapWarning": "inference.diagnostics",
    "SurrogateCATE": "estimators.surrogate.trial",
    "SurrogateEncoder": "estimators.surrogate.encoder",
    "analyze": "analysis.pipeline",
    "laplacian_penalty": "ops.penalty",
    "load": "storage",
    "load_policy": "analysis.deployment",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _MODULES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
