"""Tests specific to the CUDA back end. test_penalty.py has those shared by all back ends."""

import contextlib
import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from lite_ext import laplacian_penalty, reference
from lite_ext.ops import cuda
from tests import emulator

CPU = torch.device("cpu")
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
# Low targets give small inputs the plans of large ones: wide tiles, and several tiles per item.
COARSE, MEDIUM = cuda.Tuning(target_items=1), cuda.Tuning(target_items=24)
BARRIERS = [
    f"{header.relative_to(emulator.ROOT)}:{number}"
    for header in emulator.KERNEL_HEADERS
    for number, line in enumerate(header.read_text().splitlines(), 1)
    if line.lstrip().startswith(("sync_block();", "sync_grid();"))
]


def make_inputs(*shape, r=37, m=3, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, n, generator=generator).to(device, dtype) for n in (r, m)]


def is_bitwise_equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def assert_matches_reference(outputs, z, h, bandwidth, relative=True):
    bandwidths = torch.full(z.shape[:-2], bandwidth, dtype=torch.float64)
    inputs = [x.detach().double().requires_grad_() for x in (z, h, bandwidths)]
    value = reference.laplacian_penalty(*inputs, sigma=None if relative else inputs[2])
    expected = (value, *torch.autograd.grad(value.sum(), inputs))
    for actual_value, expected_value in zip(outputs, expected, strict=True):
        assert (actual_value - expected_value).norm() <= TOLERANCE[z.dtype] * expected_value.norm()


def describe_plan(members, b, r, m, tuning=cuda.TUNING):
    return emulator.load_module().float32.describe_plan((members, b, r, m), tuning)


@pytest.mark.parametrize("tuning", [COARSE, MEDIUM, cuda.TUNING], ids=["coarse", "medium", "fine"])
@pytest.mark.parametrize("b", [33, 128, 129, 250])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_kernel_matches_reference_for_every_plan(dtype, b, tuning):
    z, h = make_inputs(2, b, m=9, dtype=dtype)
    assert_matches_reference(
        emulator.compute_penalty(z, h, 0.5, True, True, tuning=tuning), z, h, 0.5
    )


@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize(
    ("dtype", "b", "tuning", "tile"),
    [
        pytest.param(torch.float32, 200, MEDIUM, 64, id="four wide tiles"),
        pytest.param(torch.float32, 129, cuda.TUNING, 32, id="five narrow tiles"),
        pytest.param(torch.float64, 100, MEDIUM, 32, id="four tiles of float64"),
    ],
)
def test_kernel_is_bitwise_equal_for_any_cache_size(dtype, b, tuning, tile, relative):
    z, h = make_inputs(2, b, dtype=dtype)
    run = functools.partial(emulator.compute_penalty, z, h, 5.0, relative, True)
    all_cached = run(tuning=tuning)
    assert_matches_reference(all_cached, z, h, 5.0, relative)
    # Two of the three offsets cover the diagonal and one offset with a transposed tile.
    bytes_per_offset = 2 * math.ceil(b / tile) * tile**2 * dtype.itemsize
    for offsets in (0, 2):
        smaller = tuning._replace(cache_bytes=offsets * bytes_per_offset)
        assert is_bitwise_equal(run(tuning=smaller), all_cached)


@pytest.mark.parametrize("relative", [True, False])
def test_kernel_computes_cached_distances_once(relative):
    def count_visits(tuning):
        """Count visits to tiles of z. Each passes two barriers for every 32 features."""
        barriers = []
        for r in (32, 64):
            before = emulator.get_block_barrier_count()
            emulator.compute_penalty(*make_inputs(150, r=r), 0.5, relative, True, tuning=tuning)
            barriers.append(emulator.get_block_barrier_count() - before)
        return (barriers[1] - barriers[0]) / 2

    half, full = 6, 9  # of 3 x 3 tiles. The gradients visit them all.
    assert count_visits(COARSE) == half + full
    assert count_visits(COARSE._replace(cache_bytes=0)) == (1 + relative) * half + 2 * full


@pytest.mark.parametrize(("b", "r", "slice_count"), [(100, 25, 2), (100, 150, 6), (250, 150, 4)])
def test_plan_slices_features_of_small_problem(b, r, slice_count):
    assert describe_plan(1, b, r, 2)["item_count"] == math.ceil(b / 32) ** 2 * slice_count
    z, h = make_inputs(b, r=r, m=2)
    assert_matches_reference(emulator.compute_penalty(z, h, 0.5, True, True), z, h, 0.5)


@pytest.mark.parametrize("tuning", [COARSE, cuda.TUNING], ids=["coarse", "fine"])
def test_kernel_with_mask_matches_unmasked_rows(tuning):
    z, h = make_inputs(3, 150)
    row = torch.arange(150)
    mask = torch.stack([row % 3 == 1, row > 100, row < 40])  # The last two lose whole tiles.
    z[~mask], h[~mask] = math.nan, math.inf
    value, dz, dh, dbandwidth = emulator.compute_penalty(z, h, 0.5, True, True, mask, tuning=tuning)
    assert (dz[~mask] == 0).all()
    assert (dh[~mask] == 0).all()
    for n, row_mask in enumerate(mask):
        outputs = (value[n], dz[n, row_mask], dh[n, row_mask], dbandwidth[n])
        assert_matches_reference(outputs, z[n, row_mask], h[n, row_mask], 0.5)


@pytest.mark.parametrize(
    ("transform_z", "h_scale", "sigma"),
    [
        pytest.param(lambda z: z * 1e-25, 1e-15, None, id="tiny z and h"),
        pytest.param(lambda z: z * 5e37, 1e18, None, id="huge z and h"),
        pytest.param(lambda z: z.index_fill(1, torch.tensor(0), 1e30), 1, None, id="huge column"),
        pytest.param(lambda z: z.index_fill(0, torch.tensor(0), 1e20), 1, 1.0, id="huge row"),
    ],
)
def test_kernel_handles_extreme_float32_magnitudes(transform_z, h_scale, sigma):
    z, h = make_inputs(70, r=4)
    inputs = (transform_z(z), h * h_scale, sigma or 0.5, sigma is None)
    assert_matches_reference(emulator.compute_penalty(*inputs, True, tuning=COARSE), *inputs)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("relative", [True, False])
def test_kernel_returns_limits_for_extreme_bandwidths(dtype, relative):
    z, h = make_inputs(40, dtype=dtype)
    assert all((x == 0).all() for x in emulator.compute_penalty(z, h, 1e-300, relative, True))
    value, dz, _, dbandwidth = emulator.compute_penalty(z, h, 1e300, relative, True)
    torch.testing.assert_close(value, h.var(0, correction=0).sum())
    assert (dz == 0).all()
    assert dbandwidth == 0


@pytest.mark.parametrize("tuning", [cuda.Tuning(12), cuda.TUNING], ids=["coarse", "fine"])
def test_kernel_is_bitwise_equal_for_any_schedule_and_grid(tuning):
    run = functools.partial(
        emulator.compute_penalty, *make_inputs(3, 150), 0.5, True, True, tuning=tuning
    )
    first = run(block_count=1)
    for seed, block_count in enumerate([1, 2, 5, 7, 32], 1):
        assert is_bitwise_equal(run(seed=seed, block_count=block_count), first)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_emulator_detects_missing_barrier(barrier):
    run = functools.partial(emulator.compute_penalty, *make_inputs(2, 70), 0.5, True, True)
    assert not is_bitwise_equal(run(dropped_barrier=barrier), run())


def test_scratch_bytes_are_linear_in_row_count():
    kernel = emulator.load_module().float32
    for b in (100_000, 10_000_000):
        inputs = 4 * b * (32 + 2)
        scratch = kernel.get_scratch_bytes((1, b, 32, 2), True, True, cuda.TUNING)
        assert inputs <= scratch < 1.1 * inputs + cuda.TUNING.cache_bytes


def test_plan_caches_documented_row_count():
    def is_fully_cached(b):
        plan = describe_plan(1, b, 32, 2)
        return plan["cached_offsets"] > plan["tile_count"] // 2

    assert is_fully_cached(5696)
    assert not is_fully_cached(5697)


def test_self_check_passes_in_any_mode_and_draws_no_random_numbers():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        cuda.run_self_check(emulator.compute_penalty, CPU)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.parametrize(("index", "name"), list(enumerate(["value", "dz", "dh", "dbandwidth"])))
def test_self_check_rejects_faulty_kernel(index, name, factor):
    def faulty_kernel(*arguments, **settings):
        outputs = emulator.compute_penalty(*arguments, **settings)
        outputs[index].mul_(factor)
        return outputs

    with pytest.raises(RuntimeError, match=f"self-check on cpu: {name} in"):
        cuda.run_self_check(faulty_kernel, CPU)


class TestFirstUse:
    @pytest.fixture(autouse=True)
    def emulated_gpu(self, monkeypatch):
        monkeypatch.setattr(cuda, "_checked_devices", set())
        monkeypatch.setattr(cuda, "_launch_on_gpu", emulator.compute_penalty)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def call_kernel(self):
        return cuda.compute_penalty(*make_inputs(5), 0.5, True, True)

    def test_self_check_runs_once_for_all_threads(self):
        with mock.patch.object(cuda, "run_self_check", wraps=cuda.run_self_check) as check:
            with ThreadPoolExecutor(4) as pool:
                for future in [pool.submit(self.call_kernel) for _ in range(4)]:
                    future.result()
            assert check.call_count == 1

    def test_failed_self_check_raises_on_every_call(self, monkeypatch):
        faulty_kernel = functools.partial(emulator.compute_penalty, dropped_barrier=BARRIERS[-1])
        monkeypatch.setattr(cuda, "_launch_on_gpu", faulty_kernel)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="failed its self-check"):
                self.call_kernel()

    def test_graph_capture_requires_earlier_call(self):
        capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True)
        with capturing, pytest.raises(RuntimeError, match="before capturing"):
            self.call_kernel()
        expected = self.call_kernel()
        with capturing:
            assert is_bitwise_equal(self.call_kernel(), expected)


@pytest.mark.gpu
class TestOnGpu:
    @pytest.fixture
    def inputs(self):
        """Kernel arguments, after a first call has run the self-check."""
        z, h = make_inputs(1350, r=150, m=2, device="cuda")
        cuda.compute_penalty(z, h, 0.5, True, True)
        torch.cuda.synchronize()
        return z, h, 0.5, True, True

    def test_device_is_supported(self):
        assert cuda.is_supported(torch.device("cuda")), cuda.describe_backend()

    @pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
    @pytest.mark.parametrize(
        ("shape", "r"), [((1350,), 150), ((4099,), 8), ((6000,), 3), ((700, 100), 5)]
    )
    def test_kernel_handles_more_items_than_blocks(self, dtype, shape, r):
        z, h = make_inputs(*shape, r=r, dtype=dtype)
        outputs = cuda.compute_penalty(z.cuda(), h.cuda(), 0.5, True, True)
        assert_matches_reference([output.cpu() for output in outputs], z, h, 0.5)

    def test_kernel_is_deterministic(self, inputs):
        first = cuda.compute_penalty(*inputs)
        assert all(is_bitwise_equal(cuda.compute_penalty(*inputs), first) for _ in range(200))

    def test_kernel_is_bitwise_equal_for_any_cache_size(self, inputs):
        expected = cuda.compute_penalty(*inputs)
        for cache_bytes in (0, 2 << 20):
            tuning = cuda.Tuning(cache_bytes=cache_bytes)
            assert is_bitwise_equal(cuda.compute_penalty(*inputs, tuning=tuning), expected)

    def test_kernel_does_not_read_stale_scratch(self, inputs):
        z, *others = inputs
        variants = (z, z.flip(0))
        expected = [cuda.compute_penalty(x, *others) for x in variants]
        for n in range(200):
            assert is_bitwise_equal(cuda.compute_penalty(variants[n % 2], *others), expected[n % 2])

    @pytest.mark.parametrize("masked", [False, True])
    def test_kernel_is_one_launch(self, inputs, masked):
        mask = inputs[0][:, 0] > 0 if masked else None
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            cuda.compute_penalty(*inputs, mask)
            torch.cuda.synchronize()
        on_gpu = [e.name for e in profile.events() if e.device_type.name == "CUDA"]
        assert len(on_gpu) == 1, on_gpu
        assert "laplacian_penalty" in on_gpu[0]

    def test_penalty_does_not_synchronise(self, inputs):
        z, h = (x.clone().requires_grad_() for x in inputs[:2])
        scale = torch.tensor(0.5, device="cuda")
        torch.autograd.grad(laplacian_penalty(z, h, scale), (z, h))  # Loading a kernel may wait.
        torch.cuda._sleep(2_000_000_000)
        sleep_finished = torch.cuda.current_stream().record_event()
        torch.autograd.grad(laplacian_penalty(z, h, scale), (z, h))
        assert not sleep_finished.query()

    def test_kernel_runs_on_current_stream(self, inputs):
        expected = cuda.compute_penalty(*inputs)
        z = torch.zeros_like(inputs[0])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)  # On any other stream, the kernel would see zeros.
            outputs = cuda.compute_penalty(z.copy_(inputs[0]), *inputs[1:])
        torch.cuda.synchronize()
        assert is_bitwise_equal(outputs, expected)

    def test_kernel_supports_graph_capture(self, inputs):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = cuda.compute_penalty(*inputs)
        for seed in (1, 2):
            inputs[0].copy_(make_inputs(1350, r=150, seed=seed)[0])
            graph.replay()
            assert is_bitwise_equal(outputs, cuda.compute_penalty(*inputs))

    def test_kernel_runs_concurrently_on_separate_streams(self, inputs):
        start = threading.Barrier(4)

        def call_kernel(_):
            start.wait()
            with torch.cuda.stream(torch.cuda.Stream()):
                return [output.cpu() for output in cuda.compute_penalty(*inputs)]

        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(call_kernel, range(4))
        assert all(is_bitwise_equal(other, first) for other in others)

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_kernel_runs_on_non_current_device(self):
        z, h = make_inputs(100)
        outputs = cuda.compute_penalty(z.to("cuda:1"), h.to("cuda:1"), 0.5, True, True)
        assert torch.cuda.current_device() == 0
        assert_matches_reference([output.cpu() for output in outputs], z, h, 0.5)
