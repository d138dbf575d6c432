"""`scripts/gpu_check`, with its stages stood in for."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[2] / "scripts" / "gpu_check")


@pytest.mark.parametrize(("speedup", "hangs", "misses"), [(12.0, "", 0), (9.0, "", 1), (12.0, "doctor", 1)])
def test_the_report_has_every_stage_and_marks_what_fell_short(monkeypatch, speedup, hangs, misses):
    run = {
        "backend": "Triton kernels",
        "speedup": speedup,
        "iters_per_s": 1,
        "samples_per_s": 1,
        "card_memory_mib": 999,
    }
    replies = {"nerf": {"runs": {"default": run}, "hash": None}, "eval": {"psnr": 1.0}}
    replies["hash"] = {"runs": {}, "hash": {"runs": {"default": run}}}

    def stage(command, timeout=0, text=False, **options):
        assert timeout < 480
        if hangs in command:
            raise subprocess.TimeoutExpired(command, timeout)
        reply = next((json.dumps(reply) for word, reply in replies.items() if word in command), "fine")
        return subprocess.CompletedProcess(command, 0, "A card" if text else reply.encode(), b"")

    monkeypatch.setattr(subprocess, "run", stage)
    monkeypatch.setattr(sys, "argv", [SCRIPT])
    assert runpy.run_path(SCRIPT)["main"]() == bool(misses)
    report = Path("gpu_check.md").read_text()
    assert report.count("**no**") == misses and report.count("\n## ") == 6 and "1.05 GB" in report
