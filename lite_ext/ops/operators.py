"""The penalty as a registered operator, for tensor subclasses, tracers and transforms.

`lite_ext::laplacian_penalty` returns the value, and its gradients as constants if `gradients` is
set. Its Autograd kernel differentiates one torch.func level at a time, in reverse and in forward
mode, as those of built-in operators do. So every transform composes with it, in a traced graph too.

A derivative computed from constants would have a silent derivative of 0. It therefore includes
`lite_ext::forbid_derivative` of each input: a zero that raises an error when it is differentiated.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lite_ext.ops import torch_internals
from lite_ext.ops.backends import evaluate_penalty
from lite_ext.ops.buffers import PenaltyOutputs, allocate_outputs

_library = torch.library.Library("lite_ext", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
# `gradients` is an int because DTensor caches output shapes by integer arguments and not by bools.
_library.define(
    "laplacian_penalty(Tensor z, Tensor h, Tensor? bandwidths, float bandwidth, bool relative, "
    "int gradients, Tensor? mask) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
_library.define("forbid_derivative(Tensor x) -> Tensor", tags=_TAGS)
penalty_operator = torch.ops.lite_ext.laplacian_penalty.default
_forbid_derivative = torch.ops.lite_ext.forbid_derivative.default


def scale_gradients(
    gradients: tuple[Tensor, ...], upstream: Tensor, is_needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    """The chain rule: (dz, dh, dbandwidth) times the `upstream` gradient of each member."""
    dz, dh, dbandwidth = gradients
    per_row = upstream[..., None, None] if upstream.ndim else upstream
    return (
        dz * per_row if is_needed[0] else None,
        dh * per_row if is_needed[1] else None,
        dbandwidth * upstream if is_needed[2] else None,
    )


def _run_penalty(
    z: Tensor,
    h: Tensor,
    bandwidths: Tensor | None,
    bandwidth: float,
    relative: bool,
    gradients: int,
    mask: Tensor | None,
) -> PenaltyOutputs:
    given = bandwidth if bandwidths is None else bandwidths
    return evaluate_penalty(z, h, given, relative, bool(gradients), mask)


def _allocate_outputs(z: Tensor, h: Tensor, *arguments: Any) -> PenaltyOutputs:
    *_, gradients, _ = arguments
    return allocate_outputs(z, h, gradients)


def _differentiate_penalty(keyset: Any, *arguments: Any) -> tuple[Tensor, ...]:
    *leading, gradients, mask = arguments
    inputs = leading[:3]
    # Decided at each call: a graph traced without gradients may be run with them.
    is_differentiated = _is_differentiated(*inputs)
    outputs: tuple[Tensor, ...] = torch_internals.redispatch_below_autograd(
        penalty_operator, keyset, *leading, int(gradients or is_differentiated), mask
    )
    if not is_differentiated:
        return outputs
    value = torch_internals.apply_at_current_level(_FirstDerivative.apply, *inputs, mask, outputs)
    return value, *(output if gradients else output.new_empty(0) for output in outputs[1:])


def _is_differentiated(*inputs: Tensor | None) -> bool:
    tensors = [x for x in inputs if x is not None]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(_unpack_dual(x).tangent is not None for x in tensors)


def _unpack_dual(x: Tensor) -> Any:
    # There is only level 0. A compiled graph enters it without setting the default for `level`.
    return forward_ad.unpack_dual(x, level=0)


class _FirstDerivative(torch_internals.SingleLevelFunction):
    """Makes the value in `outputs` a function of z, h and bandwidths."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, mask, outputs = arguments
        value: Tensor = outputs[0]
        ctx.save_for_backward(*inputs, *outputs[1:])
        ctx.save_for_forward(*inputs, *outputs[1:], mask)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, gradients = saved[:3], saved[3:]
        if _is_differentiated(*inputs):
            upstream = upstream + _sum_forbidden(*inputs)
        return *scale_gradients(gradients, upstream, ctx.needs_input_grad), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        *inputs, dz, dh, dbandwidth, mask = ctx.saved_tensors
        z_tangent, h_tangent, bandwidth_tangent, *_ = tangents
        with torch_internals.enable_forward_ad():
            rows: Tensor = (dz * z_tangent).sum(-1) + (dh * h_tangent).sum(-1)
            if mask is not None:  # The tangent of a masked row may be NaN.
                rows = torch.where(mask, rows, 0)
            total = rows.sum(-1)
            if bandwidth_tangent is not None:
                total = total.addcmul(dbandwidth, bandwidth_tangent)
            # The primals have no tangent at this level, so only an outer level raises the error.
            primals = [_unpack_dual(x).primal for x in inputs if x is not None]
            return total + _sum_forbidden(*primals)


def _map_penalty(
    info: Any, axes: tuple[int | None, ...], *arguments: Any
) -> tuple[PenaltyOutputs, tuple[int | None, ...]]:
    """The mapped axis becomes one more axis of members, so that vmap is still one launch."""

    def move_axis_first(argument: Any, axis: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if axis is None:
            return argument.expand(info.batch_size, *argument.shape)
        return argument.movedim(axis, 0)

    *_, gradients, _ = arguments
    outputs = penalty_operator(*map(move_axis_first, arguments, axes))
    return outputs, (0, *[0 if gradients else None] * 3)


def _sum_forbidden(*inputs: Tensor | None) -> Tensor:
    return torch.stack([_forbid_derivative(x) for x in inputs if x is not None]).sum()


def _differentiate_forbidden(keyset: Any, x: Tensor) -> Tensor:
    zero = torch_internals.redispatch_below_autograd(_forbid_derivative, keyset, x)
    return torch_internals.apply_at_current_level(_NoDerivative.apply, x, [zero])


class _NoDerivative(torch_internals.SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, outputs: list[Tensor]) -> Tensor:
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor) -> NoReturn:
        raise RuntimeError("laplacian_penalty has no second derivative.")

    jvp = backward


_library.impl("laplacian_penalty", _run_penalty, "CompositeExplicitAutograd")
_library.impl("laplacian_penalty", _differentiate_penalty, "Autograd", with_keyset=True)
torch.library.register_fake(penalty_operator, _allocate_outputs, lib=_library)
torch.library.register_vmap(penalty_operator, _map_penalty, lib=_library)

_library.impl("forbid_derivative", lambda x: x.new_zeros(()), "CompositeExplicitAutograd")
_library.impl("forbid_derivative", _differentiate_forbidden, "Autograd", with_keyset=True)
torch.library.register_vmap(
    _forbid_derivative, lambda info, axes, x: (_forbid_derivative(x), None), lib=_library
)
