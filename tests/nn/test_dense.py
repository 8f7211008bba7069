from dataclasses import fields
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lite_ext.nn.dense import DenseStack
from lite_ext.nn.inputs import RampedRows, SparseRows


def as_sparse(x):
    rows, columns = x.nonzero().T
    row_starts = torch.searchsorted(rows.contiguous(), torch.arange(len(x) + 1))
    return SparseRows(row_starts, columns.int(), x[rows, columns], tuple(x.shape))


def as_numpy(x):
    """The same input for the CPU kernels, which shares the tensors' memory."""
    if isinstance(x, SparseRows | RampedRows):
        return type(x)(*(as_numpy(getattr(x, field.name)) for field in fields(x)))
    return x.numpy() if isinstance(x, torch.Tensor) else x


def run_fused(stack, *arguments):
    return torch.from_numpy(stack(*map(as_numpy, arguments)))


def make_inputs(stack, member_count, b, source):
    generator = torch.Generator().manual_seed(b)
    # A slice of a wider tensor, as in training.
    weights = 0.3 * torch.randn(member_count, stack.size + 7, generator=generator)
    shape = (member_count, b) if source == "per member" else (b,) if source == "all rows" else (50,)
    x = torch.randn(*shape, stack.widths[0], generator=generator).relu()
    is_indexed = source in ("indexed", "sparse")
    rows = torch.randint(50, (member_count, b), generator=generator) if is_indexed else None
    return weights[:, 3:-4], x, rows


@given(
    widths=st.lists(st.integers(2, 70), min_size=1, max_size=4),
    outputs=st.sampled_from([1, 2, 16, 25, 81]),
    ending=st.sampled_from(["linear", "elu", "unit"]),
    copies=st.integers(1, 3),
    member_count=st.integers(1, 5),
    b=st.sampled_from([1, 7, 100, 259, 515]),
    source=st.sampled_from(["per member", "all rows", "indexed", "sparse"]),
)
def test_dense_stack_matches_torch(
    instruction_set, widths, outputs, ending, copies, member_count, b, source
):
    stack = DenseStack((*widths, outputs + (ending == "unit")), ending, copies)
    weights, x, rows = make_inputs(stack, member_count, b, source)
    expected = stack.forward_torch(weights.double(), x.double(), rows)
    actual = run_fused(stack, weights, as_sparse(x) if source == "sparse" else x, rows)
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_dense_stack_elu_is_accurate_over_float32_range(instruction_set):
    x = torch.cat([-torch.logspace(-20, 3, 2000), torch.logspace(-20, 30, 50)])[:, None]
    y = run_fused(DenseStack((1, 1), "elu"), torch.tensor([[1.0, 0.0]]), x)[0]
    torch.testing.assert_close(y.double(), torch.nn.functional.elu(x.double()), rtol=1e-6, atol=0)


def make_ramped_rows(x, ramp_count, run_length, spacing=1):
    """Neighbouring ramps overlap if `spacing` is below 1, and leave a gap if it is above."""
    indices = torch.arange(ramp_count)
    low, high = ((spacing * (indices % run_length) + end) / 8 - 0.25 for end in (0, 1))
    knots = torch.stack([low, torch.where(indices == 2, low, high), low + 0.05, 2 + low])
    return RampedRows(x.contiguous(), (indices // run_length % x.shape[1]).int(), knots)


@given(
    columns=st.integers(1, 40),
    ramps=st.integers(1, 40),
    run_length=st.integers(1, 20),
    spacing=st.sampled_from([0.5, 1, 2]),
    outputs=st.sampled_from([1, 5, 16, 35]),
)
def test_dense_stack_matches_torch_on_ramped_rows(
    instruction_set, columns, ramps, run_length, spacing, outputs
):
    stack = DenseStack((columns + ramps, outputs), copies=2)
    weights, x, rows = make_inputs(stack, 2, 30, "indexed")
    x = make_ramped_rows(x[:, :columns], ramps, run_length, spacing)
    expected = stack.forward_torch(weights, x, rows)
    torch.testing.assert_close(run_fused(stack, weights, x, rows), expected, rtol=1e-4, atol=1e-4)


@given(columns=st.integers(1, 70))
def test_dense_stack_is_bitwise_equal_for_float16_input(instruction_set, columns):
    stack = DenseStack((columns, 5))
    weights, x, rows = make_inputs(stack, 2, 30, "indexed")
    x = (x * torch.logspace(-7, 3, columns)).half()
    for forward in (partial(run_fused, stack), stack.forward_torch):
        assert torch.equal(forward(weights, x, rows), forward(weights, x.float(), rows))


def test_sparse_rows_getitem_matches_dense():
    _, x, rows = make_inputs(DenseStack((3, 1)), 2, 40, "sparse")
    assert torch.equal(as_sparse(x)[rows], x[rows])


def test_dense_stack_confines_nan_to_its_member(instruction_set):
    stack = DenseStack((5, 9, 3), "unit")
    weights, x, rows = make_inputs(stack, 3, 20, "indexed")
    weights[1, 0] = torch.nan
    assert run_fused(stack, weights, x, rows).isnan().flatten(1).any(1).tolist() == [
        False,
        True,
        False,
    ]


def test_dense_stack_rejects_invalid_shapes_and_dtypes():
    stack = DenseStack((5, 3))
    weights, x, rows = make_inputs(stack, 2, 20, "indexed")
    for arguments in [
        (weights[:, 1:], x, rows),
        (weights, x.double(), rows),
        (weights, x, rows.int()),
    ]:
        with pytest.raises(ValueError, match=r"Invalid (shape|kernel argument)"):
            run_fused(stack, *arguments)
