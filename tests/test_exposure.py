"""Each photo's exposure and white balance."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nerfkit.data.pixels import PixelStore
from nerfkit.runs.checkpoint import load_checkpoint
from nerfkit.training.corrections.exposure import remove_smooth_trend
from tests.captures import ring, write_transforms
from tests.helpers import checkpoint_of, relative_error, tiny, trainer

HASH = {"model": "hash", "lrate": 0.03, "batch_samples": 1024, "hash_bits": 12}


def exposed(frames, gains):
    def changed(frame, gain):
        image = (frame.read(32, 32) * [*gain, 1]).round().clip(0, 255).astype(np.uint8)
        return replace(frame, read=lambda *_: image)

    return PixelStore(list(map(changed, frames, gains)), white=True)


@pytest.mark.slow
def test_the_gains_are_found_and_have_zero_mean():
    frames, random = tiny().splits["train"], np.random.default_rng(0)
    logs = random.uniform(-0.16, 0.16, (len(frames), 1)) + random.uniform(-0.05, 0.05, (len(frames), 3))
    logs -= logs.mean(axis=0)
    made = trainer(exposed(frames, np.exp(logs)), **HASH, exposure=True, N_iters=900)
    made.is_fused = True
    for step in range(900):
        made.step(step, 0)
    found = made.corrections.exposure.gains.log()
    assert found.mean(dim=0).abs().max() < 1e-5
    assert relative_error(found, logs) < 0.6  # seeds give 0.46 to 0.53, and no learning gives 1


@pytest.mark.slow
def test_the_classic_model_learns_which_photos_are_brighter(monkeypatch):
    monkeypatch.setattr("nerfkit.training.corrections._EXPOSURE_EVERY", 1)
    frames = tiny().splits["train"][8:16]
    gains = np.where(np.arange(8)[:, None] % 2, [0.6, 0.6, 0.6], 1)
    made = trainer(exposed(frames, gains), exposure=True, N_iters=100, no_batching=False, N_rand=128)
    for step in range(100):
        made.step(step, 0)
    found = made.corrections.exposure.gains.mean(dim=1)
    assert found[::2].min() > 1 > found[1::2].max()


def test_only_what_neighbours_share_is_left_to_the_scene():
    torch.manual_seed(0)
    neighbours = (torch.arange(400)[:, None] + torch.tensor([0, -1, 1, -2, 2])) % 400
    own, shared = 0.05 * torch.randn(400, 3), 0.1 * torch.sin(torch.arange(400) * torch.pi / 100)[:, None]
    for logs in (own, own + shared):
        for _ in range(20):
            logs = remove_smooth_trend(logs, neighbours)
        assert relative_error(logs, own) < 0.6 < relative_error(own + shared, own) / 2


@pytest.mark.parametrize(
    ("is_capture", "flags", "expected"),
    [
        (True, ("--model", "hash", "--hash_bits", 8), True),
        (True, (), True),
        (True, ("--exposure", "off"), False),
        (True, ("--config", "peer.txt"), False),
        (False, (), False),
        (False, ("--exposure",), True),
    ],
)
def test_it_is_on_for_real_captures(train, tmp_path, is_capture, flags, expected):
    (tmp_path / "peer.txt").write_text("factor = 1\n")
    scene = ("--datadir", write_transforms(tmp_path / "scene", ring(9, 16, 12)), "--calibrate", "off")
    train(*scene * is_capture, *flags, "--N_iters", 1)
    saved = load_checkpoint(checkpoint_of())
    assert saved.settings.train.exposure == ("exposure.gains" in saved.training) == expected


def test_a_resumed_run_keeps_its_choice_and_its_gains(train):
    hash_model = (
        "--model",
        "hash",
        "--hash_bits",
        10,
        "--lrate",
        0.03,
        "--batch_samples",
        512,
        "--N_iters",
        100,
    )
    train(*hash_model, "--exposure", "--i_weights", 83)
    straight = load_checkpoint(checkpoint_of()).training["exposure.gains"]
    checkpoint_of().unlink()
    assert "Resuming" in train(*hash_model, "--resume")
    assert straight.std() > 0 and torch.equal(
        load_checkpoint(checkpoint_of()).training["exposure.gains"], straight
    )
