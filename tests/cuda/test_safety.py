"""A card on which something goes wrong trains on plain torch, and says so once."""

import importlib.util
import json
import sys

import pytest
import torch

from nerfkit.config.settings import ComputeSettings
from nerfkit.kernels import backend, choose_hash_backend, trust
from nerfkit.kernels.trust import Exam, Licence

CPU, EXAM = torch.device("cpu"), Exam("nerf", "fp32", 8, 4)


def doctor(nerfkit, *path, status=1):
    return [
        found
        for found in json.loads(nerfkit("doctor", *path, "--json", status=status).out)["findings"]
        if found["cause"] == "kernel_fallback"
    ]


@pytest.mark.extra("triton")
@pytest.mark.parametrize("fault", ["disagrees with its plain twin", "failed (OutOfResources"])
def test_a_kernel_that_disagrees_or_does_not_compile(exams, train, nerfkit, monkeypatch, fault):
    from triton.runtime.errors import OutOfResources

    from nerfkit.kernels.cuda.classic import sampling

    def broken(*arguments, right=sampling.resample):
        if "OutOfResources" in fault:
            raise OutOfResources(300_000, 232_448, "shared memory")
        return right(*arguments) * 1.001

    monkeypatch.setattr(sampling, "resample", broken)
    printed = train()
    assert (
        printed.count("warning") == 1
        and f"because resampling {fault}" in printed
        and "Triton kernels" not in printed
    )
    for found in (doctor(nerfkit), doctor(nerfkit, "logs/run")):
        assert len(found) == 1 and found[0]["evidence"] in printed
    assert f"because resampling {fault}" in train("--no_reload") and len(exams) == 1


@pytest.mark.extra("triton")
@pytest.mark.slow
def test_a_sound_card_passes_in_a_process_of_its_own_and_only_once(interpreter, nerfkit, monkeypatch):
    assert Licence(CPU, EXAM).warning is None
    monkeypatch.setattr(trust, "_COMMAND", (sys.executable, "-c", "raise SystemExit(3)"))
    assert Licence(CPU, EXAM).warning is None
    assert Licence(CPU, EXAM._replace(samples=9)).warning
    monkeypatch.setattr(trust, "packages", lambda: "a newer torch")
    assert Licence(CPU, EXAM).warning


@pytest.mark.extra("triton")
@pytest.mark.parametrize(
    ("program", "words", "lasts"),
    [
        (
            "import os; print('the check of marching', flush=True); os.abort()",
            "the check of marching crashed",
            True,
        ),
        (
            "import time; print('the check of marching', flush=True); time.sleep(60)",
            "marching did not end",
            True,
        ),
        ("import time; print('opening the GPU', flush=True); time.sleep(60)", "GPU did not end", False),
        ("import os; print('opening the GPU', flush=True); os.abort()", "opening the GPU crashed", False),
        ("import os; print('the check of marching', flush=True); os.kill(os.getpid(), 9)", "crashed", False),
        (
            "raise ImportError('DLL load failed')",
            "could not be started (ImportError: DLL load failed)",
            False,
        ),
    ],
    ids=["crash", "hang", "hung driver", "crashed driver", "killed", "broken Triton"],
)
def test_an_exam_that_does_not_finish(monkeypatch, program, words, lasts):
    monkeypatch.setattr(trust, "_PATIENCE_S", 1 if "sleep" in program else 60)
    monkeypatch.setattr(trust, "_COMMAND", (sys.executable, "-c", program))
    assert words in Licence(CPU, EXAM).warning
    monkeypatch.setattr(trust, "_examine", lambda device, exam: (None, True))
    assert bool(Licence(CPU, EXAM).warning) == lasts


def test_without_triton(interpreter, monkeypatch, train, nerfkit, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "triton" else find(name, *rest)
    )
    printed = train("--model", "hash", "--lrate", 0.03, "--precision", "fp16")
    assert printed.count("because Triton is not installed") == 1 and ", fp32 (here" in printed
    assert "Triton is not installed" in doctor(nerfkit)[0]["evidence"]
    monkeypatch.setattr("nerfkit.watch.fallbacks.packages", lambda: "triton too")
    assert "kernel_fallback" not in nerfkit("doctor", "--json", status=None).out


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b'{"version": 1}', b'{"version": 2, "warning": null}', b"\xff\xfe"]
)
def test_a_damaged_verdict_means_another_exam(monkeypatch, tmp_path, damage):
    monkeypatch.setattr(trust, "_examine", lambda device, exam: (None, True))
    Licence(CPU, EXAM)
    next(tmp_path.glob("verdicts/*.json")).write_bytes(damage)
    monkeypatch.setattr(trust, "_examine", lambda device, exam: ("it was examined", True))
    assert "it was examined" in Licence(CPU, EXAM).warning


@pytest.fixture
def failing_capture(monkeypatch):
    from nerfkit.kernels.cuda.replay import Replayer

    def start(self, *arguments, usual=Replayer.__init__):
        usual(self, *arguments)
        self._captures = True

    def capture(self, key, job):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(Replayer, "__init__", start)
    monkeypatch.setattr(Replayer, "_warm_up", lambda self, job: job())
    monkeypatch.setattr(Replayer, "_capture", capture)


@pytest.mark.extra("triton")
def test_a_capture_that_fails_in_the_exam(exams, failing_capture, monkeypatch):
    from nerfkit.kernels.cuda.checks import CHECKS

    monkeypatch.setitem(CHECKS, "nerf", {"a whole step": CHECKS["nerf"]["a whole step"]})
    assert "plain torch, because a whole step failed" in (warning := Licence(CPU, EXAM).warning)
    assert "CUDA graph" in warning


@pytest.mark.extra("triton")
def test_a_capture_that_fails_later_costs_only_the_graphs(card, failing_capture, train, nerfkit):
    printed = train("--N_rand", 16, "--N_iters", 2)
    assert printed.count("launched one by one") == 1 and "Triton kernels and cuBLAS" in printed
    assert "stream is capturing" in doctor(nerfkit)[0]["evidence"]


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16"), ((9, 0), "bf16")])
def test_auto_precision_by_the_cards_generation(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert backend.best_precision(torch.device("cuda"))[0] == precision


def test_mps_runs_the_torch_path(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("nerfkit.kernels.hash_backend._warm_up", lambda *arguments, **options: None)
    compute = ComputeSettings(device="mps")
    chosen = choose_hash_backend(compute, training=True), backend.choose_backend(compute, training=True)
    assert [(each.uses_triton, each.precision, "torch" in each.description) for each in chosen] == [
        (False, "fp32", True)
    ] * 2
