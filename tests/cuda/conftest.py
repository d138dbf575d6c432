import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import self_test
from nerfkit.kernels.self_test import SelfTestConfig
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def _own_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(self_test, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr("nerfkit.cli.doctor.cache_dir", lambda: tmp_path)


@pytest.fixture
def interpreter(monkeypatch):
    """The CPU stands in for a card."""
    if not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs Triton's interpreter, which is not used where there is a card")
    monkeypatch.setenv("NERFKIT_INTERPRET", "1")


@pytest.fixture
def card(interpreter, monkeypatch):
    """And it has passed its exam."""
    monkeypatch.setattr(self_test, "_examine", lambda device, exam: (None, True))


@pytest.fixture
def exams(interpreter, monkeypatch, capsys):
    """The exams are sat in this process, where a test can break a kernel. Returns the list of them."""
    from nerfkit.kernels.cuda.checks.__main__ import main

    sat = []

    def run(command, **options):
        sat.append(command)
        capsys.readouterr()
        status = main(torch.device(command[-2]), SelfTestConfig(*json.loads(command[-1])))
        return subprocess.CompletedProcess(command, status, capsys.readouterr().out.encode(), b"")

    monkeypatch.setattr(
        self_test, "subprocess", SimpleNamespace(run=run, TimeoutExpired=subprocess.TimeoutExpired)
    )
    return sat


@pytest.fixture(scope="session")
def store():
    return PixelStore(tiny().splits["train"], white=True)
