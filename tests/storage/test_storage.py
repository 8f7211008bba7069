"""Saved models. The files in saved/ are never rewritten: every later version must load them."""

import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from sklearn.linear_model import Ridge

from lite_ext import LITE, SurrogateCATE, load
from lite_ext.storage.schema import PARTS, parse_keys
from tests.storage.outputs import INPUTS, X, compute_outputs

SAVED = Path(__file__).parent / "saved"
# Each NAME-VERSION.txt holds the outputs of the release that wrote NAME-VERSION.safetensors.
RELEASED_MODELS = sorted(SAVED.glob("*.safetensors"))


@pytest.mark.filterwarnings("ignore::lite_ext.OverlapWarning")
@pytest.mark.parametrize("path", RELEASED_MODELS, ids=lambda path: path.stem)
def test_released_model_reproduces_outputs_and_round_trips(path, tmp_path):
    name, _, version = path.stem.rpartition("-")
    model = load(path)
    actual = compute_outputs(model, name, int(version))
    expected = np.loadtxt(path.with_suffix(".txt"))
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)
    model.save(tmp_path / "copy")
    assert (compute_outputs(load(tmp_path / "copy"), name, int(version)) == actual).all()


def test_released_models_contain_every_tag():
    headers = (safetensors.safe_open(path, "numpy").metadata() for path in RELEASED_MODELS)
    tags = {tag for header in headers for tag in re.findall(r'"tag": "(.+?)"', header["model"])}
    assert tags == set(PARTS)


def test_save_rejects_fitted_attribute_outside_schema(tmp_path):
    model = load(SAVED / "lite-2.safetensors")
    model.threshold_ = 0.5
    with pytest.raises(TypeError, match="threshold_"):
        model.save(tmp_path / "model")


def test_load_restores_parameters_and_fitted_attributes():
    model, trial = load(SAVED / "lite-1.safetensors"), load(SAVED / "trial-1.safetensors")
    assert isinstance(model, LITE)
    assert (model.arms_, model.n_features_in_, model.max_steps) == ((0, 1), 5, 100)
    assert model.candidates_.share.sum() == pytest.approx(1)
    assert trial.checks_[3].name == "surrogacy"


def test_predict_propensity_raises_for_format_1_model():
    with pytest.raises(ValueError, match="fit it again"):
        load(SAVED / "lite-1.safetensors").predict_propensity(INPUTS["lite"])


@pytest.mark.parametrize("tag", PARTS)
def test_schema_lists_every_constructor_parameter(tag):
    module, _, name = PARTS[tag].path.rpartition(".")
    cls = getattr(importlib.import_module(f"lite_ext.{module}"), name)
    assert set(parse_keys(PARTS[tag].given).values()) == set(inspect.signature(cls).parameters)


@pytest.mark.parametrize("preset", [None, "simulation"])
def test_new_model_round_trips(preset, tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 5))
    model = LITE(preset=preset, max_steps=20).fit(x, x[:, 1] ** 2, x[:, 0] + x[::-1, 2] * 2 > 0)
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert vars(loaded).keys() == vars(model).keys()
    assert np.array_equal(compute_outputs(loaded, "lite", 2), compute_outputs(model, "lite", 2))
    assert np.array_equal(loaded.extrapolated(2 * x), model.extrapolated(2 * x))


def test_save_requires_overwrite(tmp_path):
    model, path = load(SAVED / "lite-1.safetensors"), tmp_path / "model"
    path.write_text("existing")
    with pytest.raises(FileExistsError):
        model.save(path)
    assert path.read_text() == "existing"
    model.save(path, overwrite=True)
    assert load(path).arms_ == (0, 1)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-9], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: b"y,t\n1,0\n", "not a lite_ext model"),
        (lambda data: safetensors.numpy.save({"x": X}), "not a lite_ext model"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "newer release"),
    ],
)
def test_load_rejects_corrupt_or_newer_file(tmp_path, corrupt, message):
    (tmp_path / "model").write_bytes(corrupt((SAVED / "lite-1.safetensors").read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "model")


def test_save_rejects_third_party_regressor(tmp_path):
    model = SurrogateCATE(load(SAVED / "encoder-1.safetensors"), final_stage=Ridge())
    model.fit(
        X.reshape(-1)[:630].reshape(30, 21), np.eye(30, 10), np.arange(30) % 2, propensity=0.5
    )
    with pytest.raises(TypeError, match="Ridge"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
