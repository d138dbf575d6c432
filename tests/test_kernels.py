"""Each tuned network against its plain twin, forward and backward."""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nerfkit.cameras.rays import Rays
from nerfkit.compute.backend import choose_backend
from nerfkit.compute.buffers import BufferPool
from nerfkit.compute.cpu_adam import CpuAdam
from nerfkit.compute.optimizers import DenseAdam
from nerfkit.compute.work import Work
from nerfkit.config.settings import ComputeSettings
from nerfkit.errors import InputError
from nerfkit.host.process_group import ProcessGroup
from nerfkit.models.nerf.field import FieldShape, NerfField
from nerfkit.models.nerf.kernels import autotune, blocked, reference
from nerfkit.models.nerf.kernels.backend import requirements
from nerfkit.models.nerf.kernels.cpu import network as cpu
from nerfkit.models.nerf.kernels.cpu.renderer import CpuNerfRenderer
from nerfkit.models.nerf.kernels.reference import encode
from nerfkit.models.nerf.kernels.renderer import NerfRenderer
from nerfkit.models.nerf.kernels.types import REJOIN_LAYER
from nerfkit.rays.sampler import SamplerKernels
from nerfkit.rays.samples import RaySamples, Samples
from tests.cuda.models import requirements_of
from tests.helpers import relative_error


def blocks(dtype, emulate=False):
    return functools.partial(blocked.query_network, blocking=blocked.Blocking(dtype, 256, emulate))


CLASSIC = requirements_of("nerf")._replace(fp32_speedup=lambda: 1.0)
FLOAT32 = {"numba": cpu.query_network, "blocked": blocks(torch.float32)}
BFLOAT16_TILES = functools.partial(cpu.query_network, dtype=torch.bfloat16)
SHAPES = {
    "paper": FieldShape(),
    "odd widths": FieldShape(depth=7, width=50, position_octaves=3, view_octaves=2),
    "no views": FieldShape(depth=3, width=40, use_views=False),
    "one layer, no encoding": FieldShape(depth=1, width=16, position_octaves=0, view_octaves=0),
    "depth input": FieldShape(depth=6, width=32, coordinates=4),
}


def case(shape, seed=0, rays=70, device="cpu"):
    """Return a field, and ragged rays of which some are empty and some samples have no density."""
    torch.manual_seed(seed)
    field = NerfField(shape)
    with torch.no_grad():
        for parameter in field.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    counts = torch.randint(45, (rays,)) * (torch.rand(rays) > 0.2)
    total = int(counts.sum())
    views = torch.nn.functional.normalize(torch.randn(rays, 3))
    samples = torch.randn(total, shape.coordinates), torch.rand(total), torch.randn(total), counts, views
    return field.to(device), Samples(*(tensor.to(device) for tensor in samples))


def run(kernel, field, samples, opaque=4.0):
    """Return outputs and gradients under a random upstream gradient, which is zero for some samples."""
    work = Work()
    output = kernel(field.network(), samples, work, opaque)
    generator = torch.Generator().manual_seed(1)
    upstream = torch.randn(len(output.density), 4, generator=generator)
    upstream *= torch.rand(len(upstream), 1, generator=generator) > 0.3
    loss = (torch.column_stack(output) * upstream.to(output.density.device)).sum()
    names, parameters = zip(*field.named_parameters(), strict=True)
    return output._asdict() | dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)), work


def assert_twins(kernel, field, samples, opaque, values, gradients):
    actual, expected = (run(each, field, samples, opaque)[0] for each in (kernel, reference.query_network))
    for name, tensor in expected.items():
        assert tensor.abs().sum() > 0, name
        tolerance = values if name in ("density", "colour") else gradients
        assert relative_error(actual[name], tensor) < tolerance, name


@pytest.mark.parametrize("kernel", FLOAT32)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("opaque", [4.0, math.inf])
def test_float32_kernels_match_the_reference(kernel, shape, opaque):
    # One ReLU that rounds to the other side of zero moves a gradient by about 1e-3, and the large network has several.
    gradients = 1e-2 if shape == "paper" else 3e-3
    assert_twins(FLOAT32[kernel], *case(SHAPES[shape]), opaque, values=1e-5, gradients=gradients)


@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "values", "gradients"), [(torch.bfloat16, 0.01, 0.25), (torch.float16, 0.002, 0.08)]
)
def test_half_precision_stays_near_the_reference(dtype, emulate, values, gradients):
    field, samples = case(SHAPES["odd widths"])
    # Clear of zero density, where rounding would switch a sample's colour on or off.
    samples = samples._replace(noise=samples.noise + 3 * samples.noise.sign())
    assert_twins(blocks(dtype, emulate), field, samples, math.inf, values, gradients)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bfloat16_tiles_are_as_near_the_reference_as_torchs_bfloat16_products(shape):
    """On a CPU without bfloat16, the tiles do the same arithmetic in float32."""
    field, samples = case(SHAPES[shape])
    samples = samples._replace(noise=samples.noise + 3 * samples.noise.sign())
    kernels = reference.query_network, BFLOAT16_TILES, blocks(torch.bfloat16, emulate=True)
    expected, tiles, products = (run(kernel, field, samples, math.inf)[0] for kernel in kernels)
    for name, tensor in expected.items():
        error = relative_error(tiles[name], tensor)
        assert error < 2 * relative_error(products[name], tensor) + 0.005, name
    assert relative_error(tiles["colour"], expected["colour"]) > 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
def test_the_blocked_network_on_a_gpu(shape):
    assert_twins(FLOAT32["blocked"], *case(SHAPES[shape], device="cuda"), 4.0, values=1e-4, gradients=1e-2)


@pytest.mark.parametrize("kernel", FLOAT32)
@pytest.mark.parametrize("rays", [0, 3])
def test_no_samples_at_all(kernel, rays):
    field, _ = case(SHAPES["odd widths"])
    none = torch.zeros(0)
    empty = Samples(torch.zeros(0, 3), none, none, torch.zeros(rays).long(), torch.ones(rays, 3))
    results, work = run(FLOAT32[kernel], field, empty)
    assert not any(tensor.any() for tensor in results.values())
    assert work == Work(0, 0)


@pytest.mark.parametrize("kernel", FLOAT32)
def test_rendering_gives_what_training_gives(kernel):
    field, samples = case(SHAPES["odd widths"], rays=300)
    trained = FLOAT32[kernel](field.network(), samples, Work(), 4.0)
    with torch.no_grad():
        torch.testing.assert_close(FLOAT32[kernel](field.network(), samples, Work(), 4.0), trained)


@pytest.mark.parametrize("kernel", FLOAT32)
def test_a_second_forward_pass_does_not_spoil_the_first_ones_gradient(kernel):
    field, samples = case(SHAPES["odd widths"])
    weight = field.trunk[0].weight
    first = FLOAT32[kernel](field.network(), samples, Work(), 4.0).colour.sum()
    (alone,) = torch.autograd.grad(first, weight, retain_graph=True)
    FLOAT32[kernel](field.network(), samples._replace(points=-samples.points), Work(), 4.0)
    assert torch.equal(torch.autograd.grad(first, weight)[0], alone)


@pytest.mark.parametrize("kernel", FLOAT32)
def test_work_counts_what_was_evaluated(kernel):
    field, samples = case(SHAPES["paper"], rays=200)
    flops, total = field.network().flops, len(samples.points)
    assert flops == 1_186_816
    assert run(reference.query_network, field, samples)[1] == Work(total, 3 * total * flops)

    nothing = run(FLOAT32[kernel], field, samples._replace(noise=samples.noise - 100))[1]
    assert nothing == Work(total, total * flops)
    wall = run(FLOAT32[kernel], field, samples._replace(noise=samples.noise + 1e4))[1]
    assert wall.samples < 0.7 * total
    assert wall.samples * flops < wall.flops <= (wall.samples + 2 * 200) * flops


@pytest.mark.parametrize("kernel", FLOAT32)
def test_a_nan_weight_is_not_hidden(kernel):
    field, samples = case(SHAPES["odd widths"])
    with torch.no_grad():
        field.trunk[0].bias[3] = math.nan
        assert FLOAT32[kernel](field.network(), samples, Work(), 4.0).density.isnan().all()


def test_any_number_of_threads_gives_the_same_answer_every_time():
    field, samples = case(SHAPES["odd widths"], rays=300)
    usual, results = torch.get_num_threads(), []
    try:
        for threads in (1, 5, 5):
            torch.set_num_threads(threads)
            results.append(run(cpu.query_network, field, samples)[0])
    finally:
        torch.set_num_threads(usual)
    for name, tensor in results[0].items():
        assert torch.equal(results[1][name], results[2][name])
        assert relative_error(results[1][name], tensor) < 1e-5


@pytest.mark.slow
def test_the_tiles_of_a_processor_with_narrow_vectors(tmp_path):
    """Without features, LLVM compiles for vectors of four floats, and bfloat16 is emulated."""
    script = (
        "from tests.test_kernels import *\n"
        "assert_twins(cpu.query_network, *case(SHAPES['odd widths']), 4.0, 1e-5, 3e-3)\n"
        "test_the_bfloat16_tiles_are_as_near_the_reference_as_torchs_bfloat16_products('odd widths')\n"
        "print(cpu.PANEL)"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NERFKIT_CACHE": str(tmp_path)}
    command, root = [sys.executable, "-c", script], Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "16", done.stderr


def test_a_buffer_is_reused_only_once_its_lease_has_ended():
    pool, arguments = BufferPool(), (1000, torch.float32, torch.device("cpu"))
    first, second = pool.lease(*arguments), pool.lease(*arguments)
    address = first.data_ptr()
    assert address != second.data_ptr()
    assert address % 64 == 0
    view = first[5:]
    del first
    assert pool.lease(*arguments).data_ptr() != address
    del view
    assert pool.lease(*arguments).data_ptr() == address


@pytest.mark.parametrize(
    ("features", "settings", "expected"),
    [
        ({}, {}, "Numba kernels, fp32 (this hardware has no bfloat16)"),
        ({"avx512_bf16": True}, {}, "Numba kernels, bf16"),
        ({"avx512_bf16": True, "amx_bf16": True}, {}, "blocked torch products, bf16"),
        ({"amx_bf16": True}, {"precision": "fp32"}, "Numba kernels, fp32"),
        ({"amx_bf16": True}, {"backend": "reference"}, "reference backend, fp32"),
        ({}, {"precision": "bf16"}, "bf16 (emulated on this hardware, which is slower than fp32)"),
    ],
)
def test_the_choice_of_backend_is_stated(monkeypatch, features, settings, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    assert choose_backend(ComputeSettings(device="cpu", **settings), CLASSIC).description.endswith(expected)


@pytest.mark.parametrize(("slowed", "winner"), [(blocked, "fp32"), (cpu, "bf16")])
def test_on_a_cpu_with_bfloat16_the_faster_kernel_wins_and_keeps_winning(
    monkeypatch, tmp_path, slowed, winner
):
    clock, query_network = [0.0], slowed.query_network

    def ticking():
        clock[0] += 1
        return clock[0]

    def slow(*arguments, **keywords):
        clock[0] += 2
        return query_network(*arguments, **keywords)

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(autotune, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(autotune, "time", SimpleNamespace(perf_counter=ticking))
    needs = requirements(case(SHAPES["one layer, no encoding"])[0].network(), (8, 4), False, False)
    with monkeypatch.context() as patch:
        patch.setattr(slowed, "query_network", slow)
        first = choose_backend(ComputeSettings(device="cpu"), needs)
    assert first.precision == winner
    assert ("measured 3.0 times" in first.description) == (winner == "fp32")
    assert choose_backend(ComputeSettings(device="cpu"), needs).description == first.description


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_a_device_that_is_not_there_is_an_error(device):
    with pytest.raises(InputError, match=f"device {device}"):
        choose_backend(ComputeSettings(device=device), CLASSIC)


@pytest.mark.parametrize("seed", range(3))
def test_a_fresh_trunk_is_sparse_and_alive_in_every_layer(seed):
    field = NerfField(FieldShape(), torch.Generator().manual_seed(seed))
    hidden = position = encode(torch.rand(2000, 3, generator=torch.Generator().manual_seed(seed)) * 2 - 1, 10)
    for index, layer in enumerate(field.trunk):
        hidden = layer(torch.cat([position, hidden], dim=1) if index == REJOIN_LAYER else hidden).relu()
        assert 0.1 < (hidden > 0).float().mean() < 0.35
        assert (hidden > 0).any(dim=0).float().mean() > 0.6


def ragged_rays(count=90, samples=23):
    torch.manual_seed(0)
    rays = Rays(torch.randn(count, 3), torch.randn(count, 3))
    depths = torch.rand(count, samples).cumsum(dim=1) * 0.2
    kept = (torch.rand(count, samples) < 0.7) & (torch.rand(count, 1) < 0.8)
    views = torch.nn.functional.normalize(rays.directions)
    return RaySamples(rays, views, depths, kept, torch.randn(count, samples))


@pytest.mark.parametrize("shape", ["odd widths", "depth input", "no views"])
@pytest.mark.parametrize("is_shared", [False, True], ids=["jittered", "one row of depths"])
def test_volume_rendering_on_the_cpu_matches_its_twin(shape, is_shared):
    field, samples = case(SHAPES[shape])[0], ragged_rays()
    if is_shared:
        samples = samples._replace(
            depths=samples.depths[:1].expand(90, -1), noise=torch.ones(23).expand(90, -1)
        )
    upstream, results = torch.randn(90, 3 + 23), []
    for kind, kernel in ((CpuNerfRenderer, cpu.query_network), (NerfRenderer, reference.query_network)):
        seen = kind(functools.partial(kernel, opaque=4.0), Work()).render(field.network(), samples, 0)
        loss = (torch.cat([seen.colour, seen.weights], dim=1) * upstream).sum()
        results.append([*seen[:3], *torch.autograd.grad(loss, list(field.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        assert theirs.any() and relative_error(ours, theirs) < 1e-3


def test_placing_samples_on_the_cpu_matches_its_twin():
    ours, theirs, samples = CpuNerfRenderer(cpu.query_network, Work()), SamplerKernels(1), ragged_rays()
    cells = torch.nn.functional.pad(torch.rand(9, 12, 7) < 0.4, (1,) * 6)
    for probes in (torch.rand(90, 3, 23) * 2, torch.rand(3, 23).expand(90, -1, -1)):
        kept = [
            each.occupied(cells, torch.full((3,), -1.5), 0.3, samples.rays, probes) for each in (ours, theirs)
        ]
        assert torch.equal(*kept) and 0.05 < kept[0].float().mean() < 0.95
    numbers = [each.uniforms(0xFEDCBA98, torch.arange(90) * 50_000_000, 40) for each in (ours, theirs)]
    assert torch.equal(*numbers)
    weights = torch.rand(90, 23) ** 8 * samples.kept
    for uniform in (numbers[0], torch.linspace(0, 0.999, 40).expand(90, -1)):
        depths = [each.fine_depths(samples.depths, weights, uniform) for each in (ours, theirs)]
        torch.testing.assert_close(*depths, atol=1e-3, rtol=0)


def test_adam_on_the_cpus_threads_is_torchs():
    torch.manual_seed(0)
    start = {"a": torch.randn(70, 3), "b": torch.randn(5)}
    ours, theirs = (
        kind({name: torch.nn.Parameter(each.clone()) for name, each in start.items()}, ProcessGroup(), False)
        for kind in (CpuAdam, DenseAdam)
    )
    for is_finite in (True, True, False, True):
        gradient = torch.randn(len(ours.gradient)) * torch.logspace(-10, 0, len(ours.gradient))
        for each in (ours, theirs):
            each.gradient += gradient
            assert float(each.checksum()) == pytest.approx(float(gradient.norm()), rel=1e-5)
            each.step(torch.tensor([0.01]), torch.tensor([0.5]), torch.tensor([is_finite]))
    torch.testing.assert_close(ours.values, theirs.values)
    torch.testing.assert_close(ours.state(), theirs.state(), rtol=1e-4, atol=0)
