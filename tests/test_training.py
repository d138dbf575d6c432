"""The step, the batches and the schedules."""

import json

import numpy as np
import pytest
import torch

from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.compute.random import shuffled
from nerfkit.data.pixels import PixelStore
from nerfkit.models.base import RenderOptions
from tests.helpers import mean_gradient, relative_error, tiny, trainer


@pytest.fixture(scope="module")
def store():
    return PixelStore(tiny().splits["train"], white=True)


def batch_of(made, step=0):
    plan = made.schedule.plan(step, 0)
    return next(made.schedule.batches(plan))


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        pytest.param(("--backend", "reference"), marks=pytest.mark.slow),
        pytest.param(("--precision", "bf16"), marks=pytest.mark.slow),
        pytest.param(("--precision", "fp16"), marks=pytest.mark.slow),
        pytest.param(
            (
                "--no_batching",
                "off",
                "--use_viewdirs",
                "off",
                "--N_importance",
                0,
                "--netwidth",
                64,
                "--lindisp",
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            (
                "--embed_depth",
                "--valid_ratio",
                0.5,
                "--do_pose_normalization",
                "--target_radius",
                4,
                "--white_bkgd",
                "off",
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(("--device", "cuda", "--precision", "auto"), marks=pytest.mark.gpu),
    ],
    ids=lambda arguments: " ".join(map(str, arguments[:2])),
)
def test_the_tiny_scene_trains_to_a_real_psnr(train, nerfkit, arguments):
    train("--N_iters", 300, "--lrate_decay", 0.5, *arguments)
    # An empty picture scores about 11 dB.
    assert json.loads(nerfkit("eval", "logs/run", "--json").out)["psnr"] > 22


@pytest.mark.parametrize(
    "changes", [{"chunk": 37}, {"netchunk": 500}, {"netchunk": 1}, {"backend": "reference"}], ids=str
)
def test_chunks_and_backends_do_not_change_a_step(store, changes):
    results = []
    for each in ({}, changes):
        made = trainer(store, skip_empty=False, raw_noise_std=1.0, N_rand=96, **each)
        results.append((made.step(0, 0).losses, mean_gradient(made)))
    assert results[1][0] == pytest.approx(results[0][0], rel=1e-4)
    assert relative_error(results[1][1], results[0][1]) < 2e-3


def test_a_batch_in_which_every_ray_misses(store):
    made = trainer(store)
    made.model.occupancy.cells.zero_()
    targets = batch_of(made).colour
    assert made.step(0, 0).mse == pytest.approx(float(((1 - targets) ** 2).mean()))
    away = Rays(torch.full((2, 3), 9.0), torch.tensor([[1.0, 0, 0], [0, 0, 1]]))
    assert made.model.render_rays(away, RenderOptions()).colour.tolist() == [[1, 1, 1]] * 2


def test_a_network_that_loses_all_its_density_gets_it_back(store, caplog):
    made = trainer(store)
    torch.nn.init.constant_(made.model.fields[1].density.bias, -50)
    errors = [made.step(step, 0).mse for step in range(120)]
    assert "fine network had lost all its density" in caplog.text
    assert np.mean(errors[-20:]) < 0.3 * np.mean(errors[:20])


@pytest.mark.parametrize("size", [1, 2, 7, 64, 1000, 4097])
def test_each_epoch_is_a_new_permutation(size):
    first, second = shuffled(torch.arange(2 * size), size, key=3).reshape(2, size).tolist()
    assert sorted(first) == sorted(second) == list(range(size))
    if size >= 1000:
        assert abs(np.corrcoef([first, second, np.arange(size)])[np.triu_indices(3, 1)]).max() < 0.1


@pytest.mark.parametrize("no_batching", [False, True])
def test_a_ray_comes_with_its_own_pixel_when_sizes_differ(no_batching):
    frames = [frame.shrunk(factor) for frame, factor in zip(tiny().splits["train"], (1, 2, 3), strict=False)]
    mixed = PixelStore(frames, white=True)
    directions = torch.cat([camera_rays(camera).directions for camera in mixed.cameras])
    made = trainer(mixed, N_rand=200, no_batching=no_batching, skip_empty=False)
    for step in range(4):
        batch = batch_of(made, step)
        places = (batch.directions[:, None] - directions).norm(dim=2).argmin(dim=1)
        np.testing.assert_allclose(batch.colour * 255, mixed.rgba[places, :3], atol=1e-3)
        assert (len(batch.origins.unique(dim=0)) == 1) == no_batching
        (column, row), widths = batch.pixel.T, torch.tensor([camera.width for camera in mixed.cameras])
        assert torch.equal(
            torch.from_numpy(mixed.starts)[batch.image] + row * widths[batch.image] + column, places
        )


def test_precrop_draws_the_centre_only():
    one = PixelStore(tiny().splits["train"][:1], white=True)
    pixels = batch_of(trainer(one, precrop_iters=1, skip_empty=False)).pixel
    assert torch.equal(pixels.unique(dim=0), torch.cartesian_prod(torch.arange(8, 24), torch.arange(8, 24)))


def test_valid_ratio_unless_the_object_is_most_of_the_image():
    one = PixelStore(tiny().splits["train"][:1], white=True)
    one.rgba[:] = 0
    one.rgba[:200] = 255
    made = trainer(one, N_rand=100, valid_ratio=0.75, skip_empty=False)
    assert batch_of(made).colour[:, 0].sum() == 75
    one.rgba[:1000] = 255
    assert batch_of(made).colour[:, 0].sum() > 90


def test_schedules_fit_whichever_limit_comes_first(store):
    made = trainer(
        store, N_iters=2000, lrate=1.0, lrate_decay=1, precrop_iters=50, max_time=100, skip_empty=False
    )
    plan, train = made.schedule.plan, made.model.settings.train
    assert plan(1000, 1).rates == plan(3, 50).rates == pytest.approx([0.1])
    assert [plan(*at).cropped for at in ((49, 1), (50, 1), (3, 30))] == [True, False, False]
    assert [train.finished(*at) for at in ((1999, 99), (2000, 1), (3, 100))] == [False, True, True]
    assert [train.seconds_left(1000, 40, pace) for pace in (0.01, 1)] == [10, 60]
    assert trainer(store, lrate=1.0, lrate_decay=0, skip_empty=False).schedule.plan(10**6, 0).rates == [1]
