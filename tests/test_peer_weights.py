import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from nerfkit.runs.checkpoint import load_checkpoint
from tests.helpers import checkpoint_of, same_weights


def peer_network(depth, width, views):
    """Layers as nerf-pytorch names them, for 4 octaves of position and 1 of direction."""
    shapes = {f"pts_linears.{index}": (width, width if index else 27) for index in range(depth)}
    shapes["views_linears.0"] = (width // 2, width + 9 * views)
    heads = {"feature_linear": (width, width), "alpha_linear": (1, width), "rgb_linear": (3, width // 2)}
    state = {}
    for name, shape in (shapes | (heads if views else {"output_linear": (5, width)})).items():
        state |= {f"{name}.weight": 0.1 * torch.randn(shape), f"{name}.bias": 0.1 * torch.rand(shape[0])}
    return state


def write_tar(views=True, **options):
    torch.manual_seed(0)
    saved = {
        "network_fn_state_dict": peer_network(2, 32, views),
        "network_fine_state_dict": peer_network(3, 64, views),
    }
    torch.save(saved | {"global_step": 1000, "optimizer_state_dict": {}}, "w.tar", **options)
    return saved["network_fine_state_dict"]


def newest(run="logs/run"):
    return load_checkpoint(checkpoint_of(run))


@pytest.mark.parametrize("zipped", [True, False])
def test_imported_weights_are_kept_with_their_half_pixel_shift(train, zipped):
    fine = write_tar(_use_new_zipfile_serialization=zipped)
    train("--ft_path", "w.tar", "--render_only", "--render_test")
    assert Path("logs/run/renderonly_test_001000/r_0.png").exists()
    assert torch.equal(newest().model.fields[1].density.weight, fine["alpha_linear.weight"])

    assert "comes before ft_path" in train("--ft_path", "w.tar", "--N_iters", 1002)
    assert (newest().step, newest().cameras["val"][0].cx, newest().cameras["val"][0].cy) == (1002, 16.5, 16.5)


def test_a_peers_file_given_as_a_run_gets_advice_that_works(train, nerfkit):
    write_tar()
    assert "--ft_path FILE --N_iters 0" in nerfkit("render", "w.tar", "--out", "frames", status=2).err
    train("--ft_path", "w.tar", "--N_iters", 0)
    nerfkit("render", "logs/run", "--frames", 1, "--size", 8, "--out", "frames")
    assert len(list(Path("frames").rglob("*.png"))) == 1


def test_a_network_without_view_directions(train):
    fine = write_tar(views=False)
    assert "no step is taken" in train("--ft_path", "w.tar", "--use_viewdirs", "off")
    field = newest().model.fields[1]
    assert torch.equal(
        torch.cat([field.colour.weight, field.density.weight]), fine["output_linear.weight"][:4]
    )


def test_ft_path_takes_our_own_runs_too(train):
    train("--expname", "first")
    train("--ft_path", "logs/first")
    assert same_weights(newest().model, newest("logs/first").model)
    assert newest().pixel_shift == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("--netwidth_fine", 32), "netwidth_fine = 64"),
        (("--multires", 5), "multires = 4"),
        (("--multires_views", 3), "multires_views = 1"),
        (("--use_viewdirs", "off"), "use_viewdirs = True"),
        (("--N_importance", 0), "N_importance must be above 0"),
    ],
)
def test_a_misfit_names_the_setting(train, change, message):
    write_tar()
    assert message in train("--ft_path", "w.tar", *change, status=2)


class Touch:
    """Leaves a file behind if it is ever unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def save_npy(path):
    with path.open("wb") as file:
        np.save(file, np.array([Touch()], object))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(pickle.dumps({"network_fn_state_dict": Touch()})), "jrender"),
        (save_npy, "bmild/nerf"),
        (lambda path: torch.save({"network_fn_state_dict": Touch()}, path), "objects other than tensors"),
        (lambda path: torch.save([1], path), "not a nerf-pytorch checkpoint"),
        (lambda path: (write_tar(), path.write_bytes(path.read_bytes()[:5000])), "damaged"),
        (Path.touch, "neither"),
    ],
)
def test_other_files_are_refused_without_being_unpickled(train, write, message):
    write(Path("w.tar"))
    assert message in train("--ft_path", "w.tar", status=2)
    assert not Path("unpickled").exists()
