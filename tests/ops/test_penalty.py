"""Every back end of the penalty against the float64 reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lite_ext import laplacian_penalty, reference

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
# Results below these have underflowed in an intermediate step.
UNDERFLOW = {torch.float32: 1e-33, torch.float64: 1e-150}
parametrize_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=["float32", "float64"])


def draw_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def evaluate_with_gradients(function, z, h, **settings):
    z, h = z.detach().requires_grad_(), h.detach().requires_grad_()
    value = function(z, h, **settings)
    upstream = torch.arange(1, value.numel() + 1).to(value).reshape(value.shape)
    return [x.cpu().double() for x in (value, *torch.autograd.grad(value, (z, h), upstream))]


def assert_matches_reference(z, h, device, dtype, **settings):
    z, h = z.to(dtype), h.to(dtype)
    expected = evaluate_with_gradients(
        reference.laplacian_penalty, z.double(), h.double(), **settings
    )
    if "mask" in settings:
        settings["mask"] = settings["mask"].to(device)
    actual = evaluate_with_gradients(laplacian_penalty, z.to(device), h.to(device), **settings)
    for name, actual_value, expected_value in zip(
        ("value", "dz", "dh"), actual, expected, strict=True
    ):
        assert actual_value.shape == expected_value.shape
        max_error = TOLERANCE[dtype] * expected_value.norm() + UNDERFLOW[dtype]
        if name == "dz" and z.shape[-2] == 2 and "sigma" not in settings:
            # Two rows are always 1 / scale sigmas apart, so dz is a sum that cancels to zero.
            size = expected[0].norm() / (z[..., 0, :] - z[..., 1, :]).norm(dim=-1).min()
            max_error += TOLERANCE[dtype] * size / settings["scale"] ** 2
        assert (actual_value - expected_value).norm() <= max_error, name


@parametrize_dtype
@pytest.mark.parametrize(
    ("b", "r", "m"),
    [(2, 1, 1), (3, 2, 1), (17, 5, 3), (64, 16, 2), (65, 33, 9), (129, 150, 2), (333, 25, 19)],
)
def test_penalty_matches_reference_at_ragged_sizes(device, dtype, b, r, m):
    assert_matches_reference(draw_normal(b, r), draw_normal(b, m, seed=1), device, dtype, scale=0.7)


@parametrize_dtype
@pytest.mark.parametrize("scale", [0.05, 0.1, 0.35, 1.0])
@pytest.mark.parametrize("r", [2, 25])
def test_penalty_matches_reference_at_any_scale(device, dtype, scale, r):
    assert_matches_reference(
        draw_normal(100, r), draw_normal(100, 2, seed=1), device, dtype, scale=scale
    )


ILL_CONDITIONED_ROWS = {
    "duplicates": lambda z: z[torch.arange(len(z)) % 40],
    "near duplicates": lambda z: z[torch.arange(len(z)) % 40] + 1e-5 * z,
    "far clusters": lambda z: z + 1e3 * z[torch.arange(len(z)) % 3],
    "offset": lambda z: z + 1e4,
    "outlier": lambda z: torch.cat([z[:1] * 1e4, z[1:]]),
    "on a line": lambda z: z[:, :1] * z[:1],
    "tiny": lambda z: z * 1e-25,
    "huge": lambda z: z * 1e25,
}


@parametrize_dtype
@pytest.mark.parametrize("scale", [0.05, 1.0])
@pytest.mark.parametrize("kind", ILL_CONDITIONED_ROWS)
def test_penalty_matches_reference_on_ill_conditioned_rows(device, dtype, scale, kind):
    z = ILL_CONDITIONED_ROWS[kind](draw_normal(130, 11))
    h = draw_normal(130, 2, seed=1)
    if "duplicates" in kind and scale < 1:
        scale = 0.2  # Any lower and dz underflows relative to the value.
    assert_matches_reference(z, h, device, dtype, scale=scale)


@parametrize_dtype
def test_penalty_matches_reference_with_offset_in_h(device, dtype):
    assert_matches_reference(
        draw_normal(90, 7), draw_normal(90, 2, seed=1) + 1e5, device, dtype, scale=0.5
    )


@parametrize_dtype
def test_penalty_matches_reference_with_fixed_sigma(device, dtype):
    assert_matches_reference(
        draw_normal(70, 4), draw_normal(70, 2, seed=1), device, dtype, sigma=0.8
    )


@given(
    members=st.lists(st.integers(1, 3), max_size=2),
    b=st.integers(3, 140),
    r=st.integers(1, 40),
    m=st.integers(1, 10),
    step=st.integers(1, 3),
    transposed=st.booleans(),
    scale=st.floats(0.2, 1),
    dtype=st.sampled_from(list(TOLERANCE)),
)
def test_penalty_accepts_any_shape_and_strides(
    device, members, b, r, m, step, transposed, scale, dtype
):
    z = draw_normal(*members, b, r * step).to(dtype)[..., ::step]
    h = draw_normal(*members, b, m, seed=1).to(dtype)
    h = h.mT.contiguous().mT if transposed else h
    assert_matches_reference(z, h, device, dtype, scale=scale)


@given(seed=st.integers(0, 99), shift=st.floats(-50, 50), factor=st.floats(1e-3, 1e3))
def test_penalty_is_invariant_to_permutation_shift_and_scaling(device, seed, shift, factor):
    z, h = draw_normal(70, 6, seed=seed).to(device), draw_normal(70, 2, seed=seed + 100).to(device)
    order = draw_normal(70, seed=seed).argsort()
    transformed = laplacian_penalty((z[order] + shift) * factor, h[order] - shift, 0.4)
    assert transformed.item() == pytest.approx(laplacian_penalty(z, h, 0.4).item(), rel=1e-10)


@pytest.mark.parametrize("name", ["scale", "sigma"])
def test_penalty_passes_gradcheck(device, name):
    inputs = (draw_normal(2, 5, 3), draw_normal(2, 5, 2, seed=1), torch.tensor([0.6, 1.1]).double())
    assert torch.autograd.gradcheck(
        lambda z, h, bandwidth: laplacian_penalty(z, h, **{name: bandwidth}),
        [x.to(device).requires_grad_() for x in inputs],
        check_forward_ad=True,
    )


def test_penalty_value_is_unchanged_without_gradients(device):
    z, h = (
        draw_normal(2, 70, 5).float().to(device),
        draw_normal(2, 70, 2, seed=1).float().to(device),
    )
    value_only = laplacian_penalty(z, h)
    assert not value_only.requires_grad
    torch.testing.assert_close(
        value_only, laplacian_penalty(z.requires_grad_(), h), rtol=1e-6, atol=0
    )


@parametrize_dtype
def test_penalty_is_zero_for_one_row(device, dtype):
    z, h = draw_normal(1, 3).to(device, dtype), draw_normal(1, 2).to(device, dtype)
    assert all((x == 0).all() for x in evaluate_with_gradients(laplacian_penalty, z, h))


@parametrize_dtype
@pytest.mark.parametrize("r", [0, 5])
def test_penalty_equals_variance_for_identical_rows(device, dtype, r):
    z, h = draw_normal(1, r).expand(70, r).to(device, dtype), draw_normal(70, 2).to(device, dtype)
    value, dz, dh = evaluate_with_gradients(laplacian_penalty, z, h)
    h = h.cpu().double()
    torch.testing.assert_close(value, h.var(0, correction=0).sum(), rtol=1e-5, atol=0)
    torch.testing.assert_close(dh, 2 * (h - h.mean(0)) / 70, rtol=1e-4, atol=1e-7)
    assert (dz == 0).all()


@pytest.mark.parametrize("non_finite", [math.nan, math.inf])
@pytest.mark.parametrize("argument", ["z", "h", "scale"])
def test_penalty_confines_nan_to_non_finite_member(device, argument, non_finite):
    inputs = {
        "z": draw_normal(2, 70, 3),
        "h": draw_normal(2, 70, 2, seed=1),
        "scale": torch.ones(2),
    }
    inputs[argument].view(-1)[-1] = non_finite
    inputs = {name: x.float().to(device) for name, x in inputs.items()}
    for result in evaluate_with_gradients(laplacian_penalty, **inputs):
        assert result[0].isfinite().all()
        assert result[1].isnan().all()


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 5, 0)])
def test_penalty_accepts_empty_axes(device, shape):
    z, h = draw_normal(*shape[:2], 3).to(device), draw_normal(*shape).to(device)
    value, dz, _ = evaluate_with_gradients(laplacian_penalty, z, h)
    assert value.tolist() == [0] * shape[0]
    assert (dz == 0).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_penalty_computes_half_precision_in_float32(device, dtype):
    z, h = draw_normal(50, 4).to(device, dtype), draw_normal(50, 2, seed=1).to(device, dtype)
    value = laplacian_penalty(z.requires_grad_(), h)
    value.backward()
    assert value == laplacian_penalty(z.float(), h.float()).to(dtype)
    assert z.grad.dtype == dtype


def make_padded_batch(b, row_counts, fill_value=math.nan):
    """Members with `row_counts` unmasked rows, at random indices among rows of `fill_value`."""
    mask = draw_normal(len(row_counts), b, seed=2).argsort() < torch.tensor(row_counts)[:, None]
    z, h = draw_normal(len(row_counts), b, 7) + 100, draw_normal(len(row_counts), b, 2, seed=1)
    z[~mask], h[~mask] = fill_value, fill_value
    return z, h, mask


@parametrize_dtype
@pytest.mark.parametrize("fill_value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("bandwidth", [{"scale": 0.5}, {"sigma": 2.0}], ids=["scale", "sigma"])
def test_penalty_excludes_masked_rows(device, dtype, fill_value, bandwidth):
    z, h, mask = make_padded_batch(140, [3, 140, 64, 0, 129, 1, 65], fill_value)
    assert_matches_reference(z, h, device, dtype, mask=mask, **bandwidth)
    value, dz, dh = evaluate_with_gradients(
        laplacian_penalty,
        z.to(device, dtype),
        h.to(device, dtype),
        mask=mask.to(device),
        **bandwidth,
    )
    has_no_pairs = mask.sum(-1) < 2
    assert (value[has_no_pairs] == 0).all()
    for gradient in (dz, dh):
        assert (gradient[~mask] == 0).all()
        assert (gradient[has_no_pairs] == 0).all()


@pytest.mark.parametrize("shape", [(), (20,), (3, 1), (2, 1, 20)])
def test_penalty_broadcasts_mask(device, shape):
    z, h, mask = (
        draw_normal(2, 3, 20, 4),
        draw_normal(2, 3, 20, 2, seed=1),
        draw_normal(*shape, seed=3) > 0,
    )
    assert_matches_reference(z, h, device, torch.float64, scale=0.5, mask=mask)


def test_penalty_zeroes_masked_gradients_of_nan_member(device):
    z, h, mask = (x.to(device) for x in make_padded_batch(70, [40]))
    h[mask] = math.nan
    value, *gradients = evaluate_with_gradients(laplacian_penalty, z, h, mask=mask)
    assert value.isnan().all()
    for gradient in gradients:
        assert gradient[mask.cpu()].isnan().all()
        assert (gradient[~mask.cpu()] == 0).all()


@pytest.mark.parametrize("half_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("half_arguments", ["z", "h", "zh"])
def test_penalty_returns_float32_under_autocast(device, half_dtype, half_arguments):
    z = draw_normal(50, 4).to(device, half_dtype if "z" in half_arguments else torch.float32)
    h = 1000 * draw_normal(50, 2, seed=1).to(
        device, half_dtype if "h" in half_arguments else torch.float32
    )
    with torch.autocast(device, half_dtype):
        assert laplacian_penalty(z, h).dtype == torch.float32
        actual = evaluate_with_gradients(laplacian_penalty, z, h / 100)
        large = laplacian_penalty(z, h).item()
    assert large == pytest.approx(reference.laplacian_penalty(z.double(), h.double()).item(), 1e-4)
    assert large > torch.finfo(torch.float16).max
    expected = evaluate_with_gradients(reference.laplacian_penalty, z.double(), (h / 100).double())
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert (actual_value - expected_value).norm() <= torch.finfo(
            half_dtype
        ).eps * expected_value.norm()
