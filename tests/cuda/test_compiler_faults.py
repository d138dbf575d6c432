"""Real failures of Triton's back end and assembler. A kernel's own get its twin and a lasting verdict."""

import copy
import shlex
from pathlib import Path

import pytest

from nerfkit.compute.self_test.verdict import SelfTest
from nerfkit.models.nerf.kernels.types import RESAMPLING_CHECK
from tests.cuda.models import use_checks
from tests.cuda.test_host import CONFIG, CPU, is_cached

pytestmark = pytest.mark.extra("triton")

SOUND = """
    %range = tt.make_range {start = 0 : i32, end = 4096 : i32} : tensor<4096xi32>
    %block = arith.sitofp %range : tensor<4096xi32> to tensor<4096xf32>
    %result = math.exp %block : tensor<4096xf32>
    %start = tt.splat %out : !tt.ptr<f32> -> tensor<4096x!tt.ptr<f32>>
    %places = tt.addptr %start, %range : tensor<4096x!tt.ptr<f32>>, tensor<4096xi32>
    tt.store %places, %result : tensor<4096x!tt.ptr<f32>>
"""
NOT_LOWERED = SOUND.replace("math.exp", "math.tan")  # for which Triton has no lowering
NOT_ASSEMBLED = """
    %result = tt.elementwise_inline_asm "nonsense $0, $1;"
        {constraints = "=r,r", packed_element = 1 : i32, pure = true} %value : f32 -> f32
    tt.store %out, %result : !tt.ptr<f32>
"""


@pytest.fixture
def verdict_on(self_tests, monkeypatch, tmp_path):
    """Return the self-test's verdict if the check of a replaceable kernel compiles this Triton IR for sm_86."""
    import triton
    from triton.backends.compiler import GPUTarget

    def compile_kernel(setup):
        triton.compile("kernel.ttir", GPUTarget("cuda", 86, 32), {"enable_fp_fusion": True})

    def verdict(body):
        head = "tt.func public @kernel(%out: !tt.ptr<f32>, %value: f32)"
        Path("kernel.ttir").write_text(f"module {{ {head} {{ {body} tt.return }} }}")
        return SelfTest(CPU, CONFIG)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # a failed assembly leaves its source there
    use_checks(monkeypatch, "nerf", {RESAMPLING_CHECK: compile_kernel})
    return verdict


@pytest.mark.parametrize(
    ("body", "words"),
    [(NOT_LOWERED, "RuntimeError: PassManager::run failed"), (NOT_ASSEMBLED, "PTXASError")],
    ids=["pass", "ptxas"],
)
def test_a_kernel_that_does_not_compile_is_replaced_by_its_twin(verdict_on, monkeypatch, body, words):
    verdict = verdict_on(body)
    assert words in verdict.warning
    assert verdict.passed and verdict.replaced == (RESAMPLING_CHECK,)
    assert is_cached(monkeypatch)


@pytest.mark.parametrize(
    ("error", "is_the_kernels"),
    [
        (RuntimeError("failed to translate module to LLVM IR"), True),
        (IndexError("map::at"), True),
        (MemoryError("std::bad_alloc"), False),
        (OSError(28, "No space left on device"), False),
        (RuntimeError("Cannot find ptxas"), False),
    ],
    ids=str,
)
def test_other_errors_in_the_back_end(verdict_on, monkeypatch, error, is_the_kernels):
    def fail(*arguments):
        raise copy.copy(error)  # a traceback would keep Triton's objects alive until Python exits

    monkeypatch.setattr("triton.backends.nvidia.compiler.llvm.to_module", fail)
    verdict = verdict_on(SOUND)
    assert str(error) in verdict.warning
    assert verdict.passed == is_the_kernels and is_cached(monkeypatch) == is_the_kernels


@pytest.mark.program("sh")
@pytest.mark.parametrize(
    ("script", "is_the_kernels"),
    [
        ("kill -SEGV $$", True),
        ("kill -KILL $$", False),
        ('ulimit -f 1; trap "" XFSZ; {ptxas} "$@"', False),
        ('ulimit -f 0; trap "" XFSZ; {ptxas} "$@"', False),
    ],
    ids=["crash", "killed", "full disk", "full disk and no log"],
)
def test_an_assembler_that_does_not_finish(verdict_on, monkeypatch, tmp_path, script, is_the_kernels):
    import triton

    ptxas = shlex.quote(triton.knobs.nvidia.ptxas.path)
    wrapper = tmp_path / "ptxas"
    version = f'[ "$1" = --version ] && exec {ptxas} --version'
    wrapper.write_text(f"#!/bin/sh\n{version}\n{script.format(ptxas=ptxas)}\n")
    wrapper.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(wrapper))
    verdict = verdict_on(SOUND)
    assert "PTXASError" in verdict.warning
    assert verdict.passed == is_the_kernels and is_cached(monkeypatch) == is_the_kernels
