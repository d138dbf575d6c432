import os

import pytest

from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import trust
from tests.helpers import tiny


@pytest.fixture(autouse=True)
def _own_verdicts(monkeypatch, tmp_path):
    monkeypatch.setattr(trust, "cache_dir", lambda: tmp_path)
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
    monkeypatch.setattr(trust, "_examine", lambda device, exam: (None, True))


@pytest.fixture(scope="session")
def store():
    return PixelStore(tiny().splits["train"], white=True)
