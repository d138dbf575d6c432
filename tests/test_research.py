"""What a researcher can do with the built-in models: add a loss, query the field, and keep changes."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import nerfkit as api
from nerfkit.data.pixels import PixelStore
from tests.helpers import SMALL_VALUES, checkpoint_of, mean_gradient, metrics, relative_error, tiny, trainer
from tests.promises.observing import RELEASED

HASH = {"model": "hash", "lrate": 0.03, "batch_samples": 1000, "hash_bits": 12}
MODELS = pytest.mark.parametrize("changes", [{}, HASH], ids=["classic", "hash"])


@pytest.fixture(scope="module")
def store():
    return PixelStore(tiny().splits["train"], white=True)


@MODELS
def test_a_loss_gets_the_rays_of_its_pixels_and_each_term_is_logged(caplog, changes):
    scene, seen = api.load_scene("builtin:tiny"), []

    def loss(output, batch):
        seen.append(batch)
        return {"solid": -0.01 * output.opacity.mean(), "constant": 2.0}

    api.fit(**SMALL_VALUES | changes, extra_loss=loss, accumulate=2)
    assert metrics()[-1]["losses"]["constant"] == pytest.approx(2) and metrics()[-1]["losses"]["solid"] < 0
    assert "Numba kernels" in caplog.text and "constant 2]" in caplog.text
    batch, (column, row) = seen[-1], seen[-1].pixel.T
    directions = torch.stack([camera.rays()[1] for camera in scene.cameras()])
    torch.testing.assert_close(batch.directions, directions[batch.image, row, column])
    alpha = torch.tensor([frame.pixels(True)[..., 3].tolist() for frame in tiny().splits["train"]]) / 255
    truth = torch.stack([scene.image(index) for index in range(len(directions))])[batch.image, row, column]
    over_its_own = truth + (batch.background - 1) * (1 - alpha[batch.image, row, column, None])
    torch.testing.assert_close(batch.colour, over_its_own)


@pytest.mark.parametrize("name", ["colour", "opacity", "depth"])
@MODELS
def test_each_output_has_the_gradient_of_the_plain_backend(store, changes, name):
    def loss(output, batch):
        values = getattr(output, name).reshape(len(batch), -1).sum(dim=1)
        return 100 * (values * output.opacity.detach() * batch.pixel[:, 0].cos()).mean()

    cases = (loss, "auto"), (loss, "reference"), (None, "auto")
    made = [trainer(store, extra_loss=each, backend=backend, **changes) for each, backend in cases]
    if not changes:  # the reference backend has carved no hull
        made[1].model.occupancy = made[0].model.occupancy
        made[1].model.load_state_dict(made[0].model.state_dict())
    for each in made:
        each.step(0, 0)
    ours, plain, without = map(mean_gradient, made)
    assert relative_error(ours, plain) < 0.01 and relative_error(without, plain) > 0.5


@MODELS
@pytest.mark.slow
def test_a_depth_loss_moves_the_surface(changes):
    def depth(name, loss):
        run = api.fit(**SMALL_VALUES | changes | {"N_iters": 60, "expname": name}, extra_loss=loss)
        return run.render(run.cameras()[0]).depth[14:18, 14:18].mean()

    assert (
        depth("near", lambda output, batch: (output.opacity.detach() * output.depth).mean())
        < depth("free", None) - 0.1
    )


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda output, batch: output.opacity, r"one number.*shape \[256\]"),
        (lambda output, batch: None, "one number.*NoneType"),
        (lambda output, batch: {"rgb": 0.0}, "called 'rgb', and so does the model"),
        (0.1, "must be a function"),
    ],
)
def test_a_loss_that_cannot_be_used_is_told_why(loss, words):
    with pytest.raises(api.InputError, match=words):
        api.fit(**SMALL_VALUES, extra_loss=loss)


@pytest.mark.parametrize("name", ["nerf", "hash", "hash-contracted", "nerf-centred", "nerf-ndc-shifted"])
def test_the_field_rendered_by_hand_gives_the_runs_picture(name):
    run = api.load_run(RELEASED / "run1-checkpoint1-baselines1" / name, device="cpu", precision="fp32")
    origins, directions = (part.flatten(0, 1) for part in run.cameras()[1].resized(8, 8).rays())
    model, expected = run._checkpoint.model, run.render_rays(origins, directions)
    far = 1e3 * model.near if name == "nerf-ndc-shifted" else model.far
    depths = (1 / torch.linspace(1 / model.near, 1 / far, 1500)).expand(64, -1)
    points = origins[:, None] + depths[..., None] * directions[:, None]
    density, colour = run.field(points, directions[:, None])
    if name.startswith("nerf"):  # whose last sample stands for all that is behind it
        density, colour = (torch.cat([each, each[:, -1:]], dim=1) for each in (density, colour))
        depths = torch.nn.functional.pad(depths, (0, 1), value=1e15)
    sight = api.composite(density, colour, depths, directions, model.background)[0]
    assert expected.colour.std() > 0.02 and (sight.colour - expected.colour).abs().mean() < 0.03
    assert (sight.opacity - expected.opacity).abs().mean() < 0.04


@pytest.mark.parametrize("model", ["nerf", "hash"])
def test_the_field_has_a_gradient_and_is_solid_where_the_scene_is(trained, model):
    field, points = (
        api.load_run(trained(model)).field,
        api.load_scene("builtin:tiny").points.clone().requires_grad_(),
    )
    density, colour = field(points, torch.tensor([0.0, 0, -1]))
    assert (
        density.median() > 1 and colour.shape == points.shape and not field(points * 0 + 1.9, points)[0].any()
    )
    assert torch.autograd.grad(density.sum(), points)[0].norm(dim=1).median() > 1


@pytest.mark.parametrize("model", ["nerf", "hash"])
def test_saving_keeps_a_change_and_the_run_still_resumes(trained, nerfkit, model):
    shutil.copytree(trained(model), "logs/run")
    run, before = api.load_run("logs/run", precision="fp32"), safetensors.torch.load_file(checkpoint_of())
    camera, adam = (
        run.cameras()[0].resized(8, 8),
        torch.optim.Adam(run.field.requires_grad_().parameters(), 0.01),
    )
    original = run.render(camera).colour
    original.mean().backward()
    adam.step()
    changed = run.render(camera).colour.detach()
    assert changed.mean() < original.mean() - 0.005
    assert run.save("copy.safetensors") == Path("copy.safetensors") and run.save() == checkpoint_of()
    for path in ("copy.safetensors", "logs/run"):
        torch.testing.assert_close(
            api.load_run(path, precision="fp32").render(camera).colour, changed, atol=1e-3, rtol=0
        )
    after = safetensors.torch.load_file(checkpoint_of())
    assert all(torch.equal(after[key], part) for key, part in before.items() if not key.startswith("model."))

    place = "--basedir", "logs", "--expname", "run"
    assert (
        "Resuming" in nerfkit("train", "--config", "logs/run/args.txt", *place, "--N_iters", run.step + 1).out
    )
    for path, words in ((None, "trained since"), ("copy.safetensors", "new file"), ("a.pt", ".safetensors")):
        with pytest.raises(api.InputError, match=words):
            run.save(path)
    next(run.field.parameters()).data[0] = torch.nan
    with pytest.raises(api.InputError, match="not all finite"):
        run.save("other.safetensors")


def test_a_scenes_points_follow_its_normalisation(scene_folder):
    def angles(**settings):
        scene = api.load_scene("builtin:tiny", **settings)
        return torch.nn.functional.normalize(scene.points - scene.cameras()[3].pose[:, 3], dim=1)

    torch.testing.assert_close(angles(do_pose_normalization=True), angles())
    assert len(angles()) > 500 and api.load_scene(scene_folder, calibrate="off").points.shape == (0, 3)
