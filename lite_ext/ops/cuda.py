"""The CUDA back end of the Laplacian penalty: its launch, and a self-check on first use."""

import functools
import importlib
import importlib.util
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from lite_ext import reference
from lite_ext.ops.buffers import PenaltyOutputs, allocate_outputs


class Tuning(NamedTuple):
    """The parameters with which csrc/cuda/plan.h partitions a problem."""

    # Work items per phase: about eight for each block that a 132-multiprocessor GPU holds. It is
    # not read from the GPU, because it fixes the order of the sums.
    target_items: int = 2048
    # Holds all squared distances for up to 5,696 rows of float32. It doesn't affect results.
    cache_bytes: int = 64 << 20


TUNING = Tuning()

_MODULE_NAME = "_lite_ext_cuda"
_OUTPUT_NAMES = ("value", "dz", "dh", "dbandwidth")
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10}
# The self-check's cases, as (relative, masked, tuning). A low `target_items` gives its small input
# the plan of a large one: wide tiles, several per item. The small cache holds only some tiles.
_CHECK_CASES = (
    (True, False, TUNING),
    (False, True, TUNING),
    (True, True, Tuning(target_items=12)),
    (False, False, Tuning(target_items=12, cache_bytes=160 << 10)),
)
_checked_devices: set[torch.device] = set()
_check_lock = threading.Lock()


def is_built() -> bool:
    """Whether the package was installed with its CUDA kernel."""
    return importlib.util.find_spec(_MODULE_NAME) is not None


def is_supported(device: torch.device) -> bool:
    """Whether the kernel can run on `device`."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    return not _get_unsupported_reason(
        torch.cuda.current_device() if device.index is None else device.index
    )


def describe_backend() -> str:
    """One line on what was built, and on each GPU."""
    build = "not built"
    if is_built():
        targets = ", ".join(f"sm_{number}" for number in _load_module().get_architectures())
        major, rest = divmod(_load_module().get_runtime_version(), 1000)
        build = f"built for {targets} with CUDA {major}.{rest // 10}"
    gpus = [
        f"cuda:{i} {torch.cuda.get_device_name(i)} ({_get_unsupported_reason(i) or 'supported'})"
        for i in range(torch.cuda.device_count())
    ]
    return "; ".join([build, *(gpus or ["PyTorch sees no GPU"])])


def compute_penalty(
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None = None,
    *,
    tuning: Tuning = TUNING,
) -> PenaltyOutputs:
    """The value and its gradients, from one launch on the current stream of z's device.

    Takes validated, contiguous z (..., b, r), h (..., b, m), bandwidth (...) and a bool mask
    (..., b). Returns the value (...), dz, dh and dbandwidth (...), of which the last three are
    empty without `gradients`.
    """
    with torch.cuda.device(z.device):
        if z.device not in _checked_devices:
            _check_once(z.device)
        return _launch_on_gpu(z, h, bandwidth, relative, gradients, mask, tuning=tuning)


def launch_kernel(
    module: ModuleType,
    stream: int,
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None,
    tuning: Tuning,
) -> PenaltyOutputs:
    """`compute_penalty` through any build of csrc/cuda/module.cpp, without the self-check."""
    kernel = module.float32 if z.dtype == torch.float32 else module.float64
    outputs = allocate_outputs(z, h, gradients)
    shape = (outputs[0].numel(), *z.shape[-2:], h.shape[-1])
    # Released on return: PyTorch's allocator reuses it only for later work on this stream.
    size = kernel.get_scratch_bytes(shape, relative, gradients, tuning)
    scratch = z.new_empty(size, dtype=torch.uint8)
    bandwidths = (bandwidth.data_ptr(), 0.0) if isinstance(bandwidth, Tensor) else (0, bandwidth)
    # Positional: keywords add about a microsecond in pybind11, and this call is latency-critical.
    kernel.compute_penalty(
        shape,
        z.data_ptr(),
        h.data_ptr(),
        0 if mask is None else mask.data_ptr(),
        *bandwidths,
        relative,
        [output.data_ptr() if output.numel() else 0 for output in outputs],
        scratch.data_ptr(),
        tuning,
        z.get_device(),
        stream,
    )
    return outputs


def run_self_check(kernel: Callable[..., PenaltyOutputs], device: torch.device) -> None:
    """Raise RuntimeError unless `kernel` on `device` agrees with the reference on the CPU."""
    for relative, masked, tuning in _CHECK_CASES:
        # A new thread doesn't inherit the caller's torch modes, which could disable autograd.
        with ThreadPoolExecutor(max_workers=1) as pool:
            inputs, mask, references = pool.submit(_build_check_case, relative, masked).result()
        if mask is not None:
            mask = mask.to(device)
        for dtype, tolerance in _TOLERANCES.items():
            z, h, bandwidth = (tensor.to(device, dtype) for tensor in inputs)
            outputs = kernel(z, h, bandwidth, relative, True, mask, tuning=tuning)
            for name, output, expected in zip(_OUTPUT_NAMES, outputs, references, strict=True):
                error = float((output.cpu() - expected).norm() / expected.norm())
                if not error <= tolerance:
                    raise RuntimeError(
                        f"lite_ext's CUDA kernel failed its self-check on {device}: {name} in "
                        f"{dtype} has a relative error of {error:.1e}. Please report this with the "
                        "output of `lite-ext info`. Installing with LITE_EXT_CUDA=0 uses plain "
                        "PyTorch instead."
                    )


def _build_check_case(
    relative: bool, masked: bool
) -> tuple[list[Tensor], Tensor | None, list[Tensor]]:
    """Return [z, h, bandwidth] with ragged tiles and a duplicate row, the mask and the outputs."""
    generator = torch.Generator().manual_seed(0)
    z = torch.rand(2, 130, 37, generator=generator, dtype=torch.float64)
    h = torch.rand(2, 130, 3, generator=generator, dtype=torch.float64)
    z[:, -1] = z[:, 0]
    bandwidth = torch.tensor([0.75, 1.5], dtype=torch.float64)
    mask = None
    if masked:
        mask = torch.rand(2, 130, generator=generator) < 0.75
        z[~mask] = h[~mask] = math.nan
    inputs = [tensor.requires_grad_() for tensor in (z, h, bandwidth)]
    sigma = None if relative else bandwidth
    value = reference.laplacian_penalty(z, h, bandwidth, sigma=sigma, mask=mask)
    references = [value.detach(), *torch.autograd.grad(value.sum(), inputs)]
    return [tensor.detach() for tensor in inputs], mask, references


def _check_once(device: torch.device) -> None:
    with _check_lock:
        if device in _checked_devices:
            return
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"The first call of laplacian_penalty on {device} checks the kernel, which can't "
                "be done during CUDA graph capture. Call it once before capturing."
            )
        run_self_check(_launch_on_gpu, device)
        _checked_devices.add(device)


def _launch_on_gpu(
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None,
    *,
    tuning: Tuning,
) -> PenaltyOutputs:
    stream = torch.cuda.current_stream(z.device).cuda_stream
    return launch_kernel(_load_module(), stream, z, h, bandwidth, relative, gradients, mask, tuning)


@functools.cache
def _get_unsupported_reason(index: int) -> str:
    """Why the kernel can't run on a GPU, or "" if it can."""
    if not is_built():
        return "no kernel"
    if torch.version.hip is not None:
        return "not an NVIDIA GPU"
    with torch.cuda.device(index):
        return str(_load_module().get_unsupported_reason(index))


@functools.cache
def _load_module() -> ModuleType:
    return importlib.import_module(_MODULE_NAME)
