"""Every private name of torch that the package uses. Check these first after a torch release."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

EXTENSION_PATH = torch._C.__file__  # It links the OpenMP runtime that torch uses.
apply_fused_adam = torch._fused_adam_

# The dispatch keys of a dense tensor and of a thread in eager mode. Any other key, such as Python,
# Functionalize, ZeroTensor, PreDispatch or Tracer, changes what an operator means.
_PLAIN_KEY_NAMES = (
    *("CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"),
    *("ADInplaceOrView", "BackendSelect"),
)
_OTHER_KEY_BITS = ~functools.reduce(
    operator.or_,
    (
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
        for name in _PLAIN_KEY_NAMES
    ),
)


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An autograd function for the innermost torch.func level alone, like a built-in operator's.

    Its `apply` is the C++ one, without the Python wrapper of `torch.autograd.Function`.
    """

    apply: ClassVar[Callable[..., Tensor]]


def is_plain_eager_call(tensors: tuple[Tensor, ...]) -> bool:
    """Whether a kernel may read `tensors` through `data_ptr()`, bypassing the dispatcher."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    key_bits = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        key_bits |= torch._C._dispatch_keys(tensor).raw_repr()
    return not (key_bits & _OTHER_KEY_BITS or forward_ad._current_level >= 0)


def enable_forward_ad() -> Any:
    """A context manager for `jvp` methods, inside which torch disables outer levels too."""
    return forward_ad._set_fwd_grad_enabled(True)


def redispatch_below_autograd(overload: torch._ops.OpOverload, keyset: Any, *arguments: Any) -> Any:
    """Continue a call from its Autograd kernel, which received `keyset`."""
    with torch._C._AutoDispatchBelowAutograd():
        return overload.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def apply_at_current_level(apply: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a `SingleLevelFunction`'s `apply` from an Autograd kernel."""
    with enable_single_level_autograd_function():
        return apply(*arguments)


def get_cuda_stream_handle(device_index: int) -> int:
    """The current `cudaStream_t`, without the cost of a `torch.cuda.Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)
