"""The choice of a device, beside GPUs that torch may have no kernels for."""

import platform
import warnings

import pytest
import torch

from nerfkit.compute.devices import choose_device
from nerfkit.errors import InputError
from nerfkit.host import gpus
from nerfkit.reconstruct.plan import plan_for
from nerfkit.watch.install import torch_advice
from nerfkit.watch.install.architectures import has_kernels
from nerfkit.watch.sensors.nvml import Driver
from tests.helpers import tiny

BUILDS = {
    "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
}
GTX_1080, RTX_4090, RTX_5090 = (6, 1), (8, 9), (12, 0)


@pytest.fixture
def machine(monkeypatch):
    """Give torch some GPUs, and a build for a version of CUDA. Any use of those GPUs fails."""

    def equip(cuda, *capabilities):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: BUILDS.get(cuda, "gfx1100").split())
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GeForce")

    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(gpus.Sensors, "wait_for_driver", lambda self: Driver(cuda_major=13))
    gpus.warn_of_unused_gpu.cache_clear()
    return equip


@pytest.mark.parametrize(
    ("architecture", "runs_on", "not_on"),
    [
        ("sm_60", [(6, 0), (6, 1)], [(5, 2), (7, 0), (6, 2)]),
        ("sm_75", [(7, 5)], [(7, 0), (8, 0)]),
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (8, 7), (9, 0)]),
        ("sm_100", [(10, 0), (10, 3)], [(1, 0), (11, 0), (12, 0)]),
        ("compute_86", [(8, 6), (8, 7), (9, 0), (12, 0)], [(7, 5), (8, 0)]),
        ("sm_100a", [(10, 0)], [(10, 3)]),
        ("compute_90a", [(9, 0)], [(10, 0)]),
        ("compute_100f", [(10, 0), (10, 3)], [(12, 0)]),
    ],
)
def test_the_gpus_that_an_architecture_runs_on(architecture, runs_on, not_on):
    assert [gpu for gpu in runs_on + not_on if has_kernels([architecture], "13.0", gpu)] == runs_on


@pytest.mark.parametrize(
    ("processor", "driver", "gpu", "words"),
    [
        ("x86_64", 13, (7, 0), "/cu126`"),
        ("x86_64", 13, (7, 5), "/cu130`"),
        ("AMD64", 12, RTX_4090, "/cu126`"),
        ("AMD64", 12, RTX_5090, "Update the driver"),
        ("x86_64", None, (10, 3), "/cu130`"),
        ("x86_64", 13, (3, 7), "None of PyTorch's own builds"),
        ("aarch64", 13, (7, 5), "None of PyTorch's own builds"),
        ("aarch64", 13, (8, 7), "/cu132`"),
        ("aarch64", 13, (11, 0), "/cu130`"),
    ],
)
def test_the_build_that_is_advised(monkeypatch, processor, driver, gpu, words):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    assert words in torch_advice(driver, gpu)


@pytest.mark.parametrize(("cuda", "gpu", "fix"), [("13.0", GTX_1080, "cu126"), ("12.6", RTX_5090, "cu130")])
def test_a_gpu_without_kernels_is_left_for_the_cpu(machine, train, cuda, gpu, fix):
    plan = plan_for(tiny(), "cpu")
    machine(cuda, gpu)
    command = f"--force-reinstall torch --index-url https://download.pytorch.org/whl/{fix}`"
    printed = train("--device", "auto")
    assert "Running on cpu" in printed and "has no kernels for the GPU" in printed
    assert printed.count(command) == 1 and f"compute capability {gpu[0]}.{gpu[1]}" in printed
    assert not gpus.uses_cuda("auto") and plan_for(tiny(), "auto") == plan
    for name in ("cuda", "cuda:0"):
        assert command in train("--device", name, "--no_reload", status=2)


def test_the_gpus_that_have_kernels_are_taken_in_order(machine, caplog):
    machine("13.0", GTX_1080, RTX_4090, RTX_5090)
    for name in ("auto", "cuda"):
        assert [choose_device(name, rank)[0].index for rank in range(2)] == [1, 2]
        assert "no kernels for cuda:0" in choose_device(name)[1]
    assert choose_device("cuda:1", 1) == (torch.device("cuda", 2), "cuda:2 (GeForce)")
    for name, rank in (("cuda:0", 0), ("auto", 2)):
        with pytest.raises(InputError, match=r"device cuda:0: .* no kernels for cuda:0.*/cu126`"):
            choose_device(name, rank)
    for name, rank in (("cuda:3", 0), ("auto", 3)):
        with pytest.raises(InputError, match="device cuda:3: torch sees only 3"):
            choose_device(name, rank)
    assert [gpus.uses_cuda(name) for name in ("auto", "cuda:1", "cpu", "mps")] == [True, True, False, False]
    assert not caplog.text


def test_an_amd_gpu_is_not_judged_by_nvidias_rules(machine):
    machine(None, (11, 0))
    assert choose_device("auto")[0] == torch.device("cuda", 0)


def test_torchs_own_warning_does_not_repeat_ours(machine, monkeypatch, recwarn):
    def capability(index):
        warnings.warn_explicit("Found GPU0", UserWarning, "__init__.py", 1, module="torch.cuda")
        return GTX_1080

    machine("13.0", GTX_1080)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    assert choose_device("auto")[0].type == "cpu" and not recwarn
