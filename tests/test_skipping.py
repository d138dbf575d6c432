import json
import shutil
from dataclasses import replace

import imageio.v3 as iio
import numpy as np
import pytest
import torch

from nerfkit.cameras.rays import Rays, camera_rays
from nerfkit.data.builtin import builtin_scene
from nerfkit.data.pixels import PixelStore
from nerfkit.models import field_schedule
from nerfkit.rays.hull import carve
from nerfkit.rays.occupancy import OccupancyGrid
from nerfkit.runs.checkpoint import load_checkpoint
from tests.helpers import checkpoint_of, edit_json, metrics, tiny


def occupancy(run="logs/run"):
    return load_checkpoint(checkpoint_of(run)).model.occupancy


@pytest.mark.parametrize("seed", range(3))
def test_lookups_match_plain_indexing_and_survive_saving(seed):
    torch.manual_seed(seed)
    grid = OccupancyGrid(torch.nn.functional.pad(torch.rand(3, 5, 7) > 0.5, (1,) * 6), torch.randn(3), 0.3)
    grid = OccupancyGrid.from_state(grid.state())
    rays, depths = Rays(grid.low + torch.rand(60, 3), torch.randn(60, 3)), torch.rand(60, 9) * 2
    expected = [
        all(0 <= i < n for i, n in zip(cell, grid.cells.shape, strict=True)) and bool(grid.cells[tuple(cell)])
        for cell in ((rays.at(depths) - grid.low) / 0.3).floor().long().view(-1, 3).tolist()
    ]
    assert grid.holds(rays, depths).view(-1).tolist() == expected
    assert 0 < sum(expected) < len(expected)


def test_the_hull_holds_every_solid_and_little_else():
    hull = carve(PixelStore(tiny().splits["train"], white=True), 2, 6)
    torch.manual_seed(0)
    sphere, cube = torch.nn.functional.normalize(torch.randn(3000, 3)), torch.rand(3000, 3) * 2 - 1
    solids = [
        torch.tensor([0.35, -0.3, 0.15]) + 0.55 * sphere,
        torch.tensor([-0.25, 0.3, 0.55]) + 0.33 * sphere,
        torch.tensor([-0.4, 0.35, -0.2]) + 0.4 * cube,
    ]
    assert hull.grid.contains(torch.cat(solids)).all()
    assert hull.grid.contains(1.5 * sphere).float().mean() < 0.05
    assert hull.agreement == 1
    assert hull.share < 0.1


def test_the_hull_keeps_ropes_in_views_it_never_saw():
    scene = builtin_scene("ship")
    hull = carve(PixelStore([frame.shrunk(4) for frame in scene.splits["train"][::2]], white=True), 2, 6)
    frame = scene.splits["val"][3].shrunk(4)
    solid = torch.from_numpy(np.flatnonzero(frame.pixels(True)[..., 3]))
    depths = torch.linspace(2, 6, 600).expand(len(solid), -1)
    assert hull.grid.holds(camera_rays(frame.camera, solid), depths).any(dim=1).all()
    assert hull.share < 0.03


@pytest.mark.parametrize("white", [True, False])
def test_what_shows_under_zero_alpha_counts_only_without_white(white):
    def painted(frame):
        return replace(frame, read=lambda width, height: frame.read(width, height) | np.uint8([64, 0, 0, 0]))

    assert (carve(PixelStore(list(map(painted, tiny().splits["train"])), white), 2, 6) is not None) == white


def test_wrong_cameras_carve_nothing(train, scene_folder):
    def swap(document):
        first, second = document["frames"][2], document["frames"][9]
        first["file_path"], second["file_path"] = second["file_path"], first["file_path"]

    edit_json(scene_folder, swap, ["train"])
    assert "views disagree" in train("--datadir", scene_folder, "--camera_axes", "RUB")
    assert occupancy().cells[1:-1, 1:-1, 1:-1].all()


def test_skipping_can_be_turned_off_and_the_reference_evaluates_every_sample(train):
    train("--expname", "on")
    train("--expname", "off", "--skip_empty", "off")
    train("--expname", "reference", "--backend", "reference")
    per_ray = {
        run: (m := metrics(f"logs/{run}")[-1])["samples_per_s"] / m["rays_per_s"]
        for run in ("on", "off", "reference")
    }
    assert per_ray["reference"] == pytest.approx(24 + 24 + 16)
    assert per_ray["on"] < 0.4 * per_ray["off"]
    assert occupancy("logs/off") is None
    assert occupancy("logs/reference") is None


def test_a_checkpoints_grid_outlives_the_off_switch(train):
    train()
    before = occupancy()
    weights = shutil.move("logs/run", "earlier")
    assert "still skipped" in train(
        "--ft_path", weights, "--N_iters", 6, "--backend", "reference", "--skip_empty", "off"
    )
    assert torch.equal(occupancy().cells, before.cells)


@pytest.mark.slow
def test_without_outlines_empty_space_is_learned(train, scene_folder, nerfkit, monkeypatch):
    for split, frames in tiny().splits.items():
        for frame in frames:
            iio.imwrite(scene_folder / split / f"{frame.name}.png", frame.pixels(True)[..., :3])
    monkeypatch.setattr(field_schedule, "_RAYS_PER_UPDATE", 8192)
    arguments = ("--datadir", scene_folder, "--camera_axes", "RUB", "--i_print", 50)
    assert "the outlines leave" in train(*arguments, "--N_iters", 1, "--expname", "plain")
    monkeypatch.setattr("nerfkit.data.pixels.is_on_plain_background", lambda *_: False)
    assert "found from the density" in train(*arguments, "--N_iters", 100)
    train(*arguments, "--N_iters", 500)
    first, last = (line["samples_per_s"] / line["rays_per_s"] for line in (metrics()[0], metrics()[-1]))
    assert last < 0.5 * first
    assert json.loads(nerfkit("eval", "logs/run", "--json").out)["psnr"] > 22
