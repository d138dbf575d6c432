"""On a GPU where something goes wrong, plain torch takes over as much as it must, and the run says so once."""

import importlib.util
import json
import sys

import pytest
import torch

from nerfkit.compute import backend, devices
from nerfkit.compute.devices import runs_triton
from nerfkit.compute.self_test import verdict as self_test
from nerfkit.compute.self_test.verdict import SelfTest
from nerfkit.config.settings import ComputeSettings
from nerfkit.models.hashgrid.kernels.types import NETWORK_CHECK, RMSPROP_CHECK
from nerfkit.models.nerf.kernels.types import ENCODING_CHECK, LOOKUP_CHECK, RESAMPLING_CHECK
from nerfkit.rays.kernels.types import PIXELS_CHECK
from tests.cuda.models import SELF_TESTS, checks_of, requirements_of, use_checks
from tests.cuda.spies import use_tapes
from tests.cuda.test_steps import CLASSIC, HASH
from tests.helpers import mean_gradient, relative_error, trainer

CPU, CONFIG = torch.device("cpu"), SELF_TESTS["nerf"]


def doctor(nerfkit, *path, status=1):
    findings = json.loads(nerfkit("doctor", *path, "--json", status=status).out)["findings"]
    return [found for found in findings if found["cause"] == "kernel_fallback"]


@pytest.mark.extra("triton")
@pytest.mark.parametrize("fault", ["disagrees with its plain twin", "failed (OutOfResources"])
@pytest.mark.slow
def test_a_kernel_that_fails_and_has_no_twin_to_stand_in(self_tests, train, nerfkit, monkeypatch, fault):
    from triton.runtime.errors import OutOfResources

    from nerfkit.models.nerf.kernels.cuda import sampling

    def broken(*arguments, right=sampling.pack):
        if "OutOfResources" in fault:
            raise OutOfResources(300_000, 232_448, "shared memory")
        return (packed := right(*arguments))._replace(points=packed.points * 1.001)

    monkeypatch.setattr(sampling, "pack", broken)
    printed = train()
    assert printed.count("warning") == 1 and "Triton kernels" not in printed
    assert f"because packing samples {fault}" in printed
    for found in (doctor(nerfkit), doctor(nerfkit, "logs/run")):
        assert len(found) == 1 and found[0]["evidence"] in printed
    assert f"because packing samples {fault}" in train("--no_reload") and len(self_tests) == 1


@pytest.mark.extra("triton")
@pytest.mark.parametrize(
    ("model", "name", "function"),
    [
        ("nerf", LOOKUP_CHECK, "models.nerf.kernels.cuda.sampling.occupied"),
        ("nerf", RESAMPLING_CHECK, "models.nerf.kernels.cuda.sampling.resample"),
        ("nerf", ENCODING_CHECK, "models.nerf.kernels.cuda.encoding.encode_into"),
        ("nerf", PIXELS_CHECK, "rays.kernels.cuda.gather_batch"),
        ("hash", NETWORK_CHECK, "models.hashgrid.kernels.cuda.network.forward"),
        ("hash", RMSPROP_CHECK, "models.hashgrid.kernels.cuda.rmsprop.TritonSparseRmsprop.step"),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_fails_is_replaced_by_its_twin_alone(
    self_tests, store, monkeypatch, caplog, model, name, function
):
    from triton.runtime.errors import OutOfResources

    def broken(*arguments, **options):
        raise OutOfResources(300_000, 232_448, "shared memory")

    changes = HASH if model == "hash" else CLASSIC
    with monkeypatch.context() as patch:
        patch.setattr(devices, "runs_triton", runs_triton)
        plain = trainer(store, **changes)
    use_checks(monkeypatch, model, {key: checks_of(model)[key] for key in (name, "compositing")})
    monkeypatch.setattr(f"nerfkit.{function}", broken)
    use_tapes(monkeypatch)
    made = trainer(store, **changes)
    assert made.backend.uses_triton
    assert caplog.text.count(f"plain torch takes the place of {name}, because") == 1
    made.step(0, 0), plain.step(0, 0)
    assert relative_error(mean_gradient(made), mean_gradient(plain)) < 0.01
    assert trainer(store, **changes).backend.replaced == {name} and len(self_tests) == 2


@pytest.mark.extra("triton")
@pytest.mark.slow
def test_a_sound_gpu_passes_in_a_process_of_its_own_and_only_once(interpreter, nerfkit, monkeypatch):
    assert SelfTest(CPU, CONFIG).warning is None
    monkeypatch.setattr(self_test, "_COMMAND", (sys.executable, "-c", "raise SystemExit(3)"))
    assert SelfTest(CPU, CONFIG).warning is None
    assert SelfTest(CPU, CONFIG._replace(sizes=(9, 4))).warning
    monkeypatch.setattr(self_test, "packages", lambda: "a newer torch")
    assert SelfTest(CPU, CONFIG).warning


@pytest.mark.extra("triton")
@pytest.mark.parametrize(
    ("said", "program", "words", "lasts"),
    [
        ("the check of marching", "os.abort()", "the check of marching crashed", True),
        ("the check of marching", "time.sleep(60)", "marching did not end", True),
        ("opening the GPU", "time.sleep(60)", "GPU did not end", False),
        ("opening the GPU", "os.abort()", "opening the GPU crashed", False),
        ("the check of marching", "os.kill(os.getpid(), 9)", "crashed", False),
        ("", "raise ImportError('DLL failed')", "could not be started (ImportError: DLL failed)", False),
    ],
    ids=["crash", "hang", "hung driver", "crashed driver", "killed", "broken Triton"],
)
@pytest.mark.slow
def test_a_self_test_that_does_not_finish(monkeypatch, said, program, words, lasts):
    program = f"import os, time; print({said!r}, flush=True); {program}"
    monkeypatch.setattr(self_test, "_PATIENCE_S", 1 if "sleep" in program else 60)
    monkeypatch.setattr(self_test, "_COMMAND", (sys.executable, "-c", program))
    assert words in SelfTest(CPU, CONFIG).warning
    monkeypatch.setattr(self_test, "_examine", lambda device, config: (None, True))
    assert bool(SelfTest(CPU, CONFIG).warning) == lasts


def test_without_triton(interpreter, monkeypatch, train, nerfkit, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "triton" else find(name, *rest)
    )
    printed = train("--model", "hash", "--lrate", 0.03, "--precision", "fp16")
    assert printed.count("because Triton is not installed") == 1 and ", fp32 (here" in printed
    assert "Triton is not installed" in doctor(nerfkit)[0]["evidence"]
    monkeypatch.setattr("nerfkit.watch.install.self_test_cache.packages", lambda: "triton too")
    assert "kernel_fallback" not in nerfkit("doctor", "--json").out


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"version": 1}', b'{"version": 2, "warning": null}', b"\xff\xfe"]
)
def test_a_damaged_verdict_means_another_self_test(monkeypatch, tmp_path, damage):
    monkeypatch.setattr(self_test, "_examine", lambda device, config: (None, True))
    SelfTest(CPU, CONFIG)
    next(tmp_path.glob("verdicts/*.json")).write_bytes(damage)
    monkeypatch.setattr(self_test, "_examine", lambda device, config: ("it was tested", True))
    assert "it was tested" in SelfTest(CPU, CONFIG).warning


@pytest.fixture
def failing_capture(monkeypatch):
    from nerfkit.compute.graphs import GraphCache

    def start(self, *arguments, usual=GraphCache.__init__):
        usual(self, *arguments)
        self._captures = True

    def capture(self, key, job):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphCache, "__init__", start)
    monkeypatch.setattr(GraphCache, "_warm_up", lambda self, job: job())
    monkeypatch.setattr(GraphCache, "_capture", capture)


@pytest.mark.extra("triton")
def test_a_capture_that_fails_in_the_self_test(self_tests, failing_capture, monkeypatch):
    use_checks(monkeypatch, "nerf", {"a whole pass": checks_of("nerf")["a whole pass"]})
    assert "plain torch, because a whole pass failed" in (warning := SelfTest(CPU, CONFIG).warning)
    assert "CUDA graph" in warning


@pytest.mark.extra("triton")
@pytest.mark.slow
def test_a_capture_that_fails_later_costs_only_the_graphs(tested_gpu, failing_capture, train, nerfkit):
    printed = train("--N_rand", 16, "--N_iters", 2)
    assert printed.count("launched one by one") == 1 and "Triton kernels and cuBLAS" in printed
    assert "stream is capturing" in doctor(nerfkit)[0]["evidence"]


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16"), ((9, 0), "bf16")])
def test_auto_precision_by_the_gpus_generation(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert backend.best_precision(torch.device("cuda"))[0] == precision


def test_mps_runs_the_torch_path(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    compute = ComputeSettings(device="mps")
    for name in ("hash", "nerf"):
        chosen = backend.choose_backend(compute, requirements_of(name), training=True)
        assert not chosen.uses_triton and chosen.precision == "fp32" and "torch" in chosen.description
