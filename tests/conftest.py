import os
from pathlib import Path

import hypothesis
import pytest
import torch

from lite_ext.ops import native

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of the public benchmark data, which is not shipped with the project."""
    directory = os.environ.get("LITE_EXT_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("LITE_EXT_DATA does not name a directory")
    return Path(directory)


@pytest.fixture
def set_threads():
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)


@pytest.fixture(params=native.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[request.param])
