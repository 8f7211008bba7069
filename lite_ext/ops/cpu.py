"""The penalty's CPU kernel, on the threads of torch's OpenMP runtime."""

import _lite_ext_cpu
import torch
from torch import Tensor

from lite_ext.ops import native, torch_internals
from lite_ext.ops.buffers import PenaltyOutputs, allocate_outputs

_HAS_OPENMP = _lite_ext_cpu.use_openmp_runtime_of(torch_internals.EXTENSION_PATH)


def describe_backend() -> str:
    """One line with the instruction sets and the thread count."""
    active, *others = native.INSTRUCTION_SETS
    suffix = f" (also runs {', '.join(others)})" if others else ""
    return f"{active}{suffix}; threads: {get_team_size()}"


def get_team_size() -> int:
    """The number of threads that one kernel call can use."""
    return torch.get_num_threads() if _HAS_OPENMP else 1


def compute_penalty(
    z: Tensor,
    h: Tensor,
    bandwidth: float | Tensor,
    relative: bool,
    gradients: bool,
    mask: Tensor | None = None,
) -> PenaltyOutputs:
    value, dz, dh, dbandwidth = outputs = allocate_outputs(z, h, gradients)
    kernels = native.kernels
    kernel = (
        kernels.compute_penalty_f32 if z.dtype == torch.float32 else kernels.compute_penalty_f64
    )
    # Positional: keywords add about a microsecond in pybind11, and this call is latency-critical.
    kernel(
        value.numel(),
        *z.shape[-2:],
        h.shape[-1],
        z.data_ptr(),
        h.data_ptr(),
        *((bandwidth.data_ptr(), 0.0) if isinstance(bandwidth, Tensor) else (0, bandwidth)),
        relative,
        value.data_ptr(),
        dz.data_ptr(),
        dh.data_ptr(),
        dbandwidth.data_ptr() if gradients else 0,
        0 if mask is None else mask.data_ptr(),
        torch.get_num_threads(),
    )
    return outputs
