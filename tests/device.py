"""A mock GPU, which computes on the host and enforces a GPU's restrictions.

Its tensors report the device "meta". It raises when they are mixed with host tensors, and on
float64 as Apple's GPUs do. It records kernel launches, synchronisations and the largest tensor.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
_NO_LAUNCH_OPS = {
    aten.empty,
    aten.empty_like,
    aten.new_empty,
    aten.empty_strided,
    aten._unsafe_view,
}


class MockDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.host_tensor = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return MockDeviceMode.active.__torch_dispatch__(func, types, args, kwargs)


def _unwrap_tensors(tree):
    return tree_map_only(MockDeviceTensor, lambda tensor: tensor.host_tensor, tree)


class MockDeviceMode(TorchDispatchMode):
    active = None

    def __init__(self):
        super().__init__()
        self.launches, self.sync_count, self.max_bytes = Counter(), 0, 0

    def __enter__(self):
        MockDeviceMode.active = self
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_device = any(isinstance(x, MockDeviceTensor) for x in tensors)
        writes_device = kwargs["device"] == DEVICE if kwargs.get("device") else reads_device
        if not (reads_device or writes_device):
            return func(*args, **kwargs)
        if reads_device and any(x.ndim and not isinstance(x, MockDeviceTensor) for x in tensors):
            raise RuntimeError(f"{func} mixes tensors on the host and on the device")
        if kwargs.get("device"):
            kwargs["device"] = HOST
        result = func(*_unwrap_tensors(args), **_unwrap_tensors(kwargs))
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(x.dtype == torch.float64 for x in outputs):
            raise RuntimeError(f"{func} returns float64, which the device lacks")

        # A copy in either direction blocks, and so does reading one number.
        is_transfer = func is aten._to_copy.default and reads_device != writes_device
        if is_transfer or func is aten._local_scalar_dense.default:
            self.sync_count += 1
        elif not (func.is_view or func.overloadpacket in _NO_LAUNCH_OPS):
            self.launches[func.overloadpacket.__name__] += 1
        self.max_bytes = max([self.max_bytes, *(x.untyped_storage().nbytes() for x in outputs)])
        if func._schema.is_mutable:
            return args[0] if outputs else result
        if not writes_device:
            return result
        # A view is an inference tensor only if its base is.
        inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            return tree_map_only(torch.Tensor, MockDeviceTensor, result)
