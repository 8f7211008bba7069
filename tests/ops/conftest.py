import pytest

from lite_ext.ops import backends, blockwise, native


@pytest.fixture(
    params=[
        *native.INSTRUCTION_SETS,
        "blockwise",
        "emulator",
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """Routes the penalty to each back end in turn, and gives the device for its tensors."""
    if request.param == "gpu":
        return "cuda"
    if request.param == "emulator":
        from tests import emulator

        monkeypatch.setattr(backends, "select_kernel", lambda device: emulator.compute_penalty)
    elif request.param == "blockwise":
        monkeypatch.setattr(backends, "select_kernel", lambda device: blockwise.compute_penalty)
        monkeypatch.setattr(
            blockwise, "MAX_BLOCK_ELEMENTS", 100_000
        )  # Several blocks in small tests.
    else:
        monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[request.param])
    return "cpu"
