"""A user's own field or Model gets all that the built-in ones get, and no file ever causes code to be run."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import nerfkit as api
from tests.helpers import checkpoint_of, metrics
from tests.own_models import Voxels, Whole

SETTINGS = {
    "expname": "run",
    "device": "cpu",
    "N_samples": 24,
    "N_importance": 8,
    "N_rand": 256,
    "lrate": 0.3,
}
FLAGS = [
    "--datadir",
    "builtin:tiny",
    *(word for key, value in SETTINGS.items() for word in (f"--{key}", value)),
]
MODEL = "--model", "my models/mine.py:Voxels"


@pytest.fixture(autouse=True)
def _users_file():
    Path("my models").mkdir()
    text = Path(__file__).with_name("own_models.py").read_text()
    Path("my models/mine.py").write_text(f"{text}\nopen('imported', 'w').close()\n")


def fit(model, **changes):
    return api.fit("builtin:tiny", model=model, **SETTINGS | {"N_iters": 3} | changes)


@pytest.mark.parametrize(("name", "score"), [("Voxels", 21), ("Whole", 16)])  # an empty picture has 11 dB
@pytest.mark.slow
def test_it_trains_resumes_to_the_bit_scores_and_renders(nerfkit, name, score):
    model = "--model", f"my models/mine.py:{name}"
    nerfkit("train", *FLAGS, *model, "--N_iters", 100, "--i_weights", 60, "--expname", "straight")
    shutil.copytree("logs/straight", "logs/run")
    checkpoint_of().unlink()
    assert "Found step 60" in nerfkit("train", *FLAGS, *model, "--N_iters", 100).out
    straight, resumed = (
        safetensors.torch.load_file(checkpoint_of(run)) for run in ("logs/straight", "logs/run")
    )
    assert straight.keys() == resumed.keys() and all(
        torch.equal(straight[key], resumed[key]) for key in straight
    )
    assert json.loads(nerfkit("eval", "logs/run", *model, "--json").out)["psnr"] > score
    nerfkit("render", "logs/run", *model, "--out", "frames", "--frames", 2, "--layers", "colour,depth")
    assert len(list(Path("frames").rglob("*.png"))) == 4
    nerfkit("report", "logs/run")
    assert "classic model" in nerfkit("export", "logs/run", *model, "--out", "a.tar", status=2).err


@pytest.mark.extra("trimesh")
@pytest.mark.extra("skimage")
def test_it_gives_a_mesh(nerfkit):
    nerfkit("train", *FLAGS, *MODEL, "--N_iters", 80)
    printed = nerfkit("export", "logs/run", *MODEL, "--out", "a.ply", "--resolution", 32, "--json").out
    assert json.loads(printed)["faces"] > 200


def test_a_model_has_its_own_losses_rates_and_callback():
    model = Whole()
    run = fit(model, i_print=3)
    assert metrics()[-1]["losses"].keys() == {"rgb", "smooth"}
    assert (run.field.steps, run.field.gain) == (3, 1) and model.voxels.grid.abs().max() > 0.5
    assert model.gain.requires_grad and run.field is not model and isinstance(run.field, Whole)
    assert fit(model, N_iters=5, resume=True).field.steps == 5


def test_a_module_is_trained_in_place_and_its_run_keeps_its_grid():
    module = Voxels()
    run = fit(module, refine_poses=True)
    assert torch.equal(run.field.grid, module.grid) and module.grid.requires_grad
    camera = run.cameras("val")[0]
    for again in (Voxels, Voxels(), MODEL[1]):
        assert torch.equal(
            api.load_run("logs/run", model=again).render(camera).colour, run.render(camera).colour
        )
    assert run.render(camera).opacity[0, 0] == 0  # outside the hull, where the field itself is not empty


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "logs/run"),
        ("render", "logs/run", "--out", "a.png"),
        ("export", "logs/run", "--out", "a.tar"),
        ("train", "--config", "logs/run/args.txt"),
        ("train", *FLAGS, "--expname", "other", "--ft_path", "logs/run"),
    ],
    ids=lambda command: " ".join(map(str, (command[0], *command[-2:]))),
)
def test_no_checkpoint_or_config_causes_an_import(nerfkit, command):
    nerfkit("train", *FLAGS, *MODEL, "--N_iters", 1)
    Path("imported").unlink()
    said = nerfkit(*command, status=2).err
    assert "mine.py:Voxels" in said and "pass --model" in said
    with pytest.raises(api.InputError, match="model="):
        api.load_run("logs/run")
    with pytest.raises(api.InputError, match="model="):
        api.fit(config="logs/run/args.txt")
    assert not Path("imported").exists() and checkpoint_of().exists()


def test_weights_that_do_not_fit_leave_the_checkpoints_alone():
    fit(Voxels, i_weights=1)
    before = sorted(Path("logs/run/checkpoints").iterdir())
    with pytest.raises(api.InputError, match=r"do not fit this model.*size mismatch for grid"):
        fit(Voxels(side=8), N_iters=9, resume=True)
    assert sorted(Path("logs/run/checkpoints").iterdir()) == before


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.py:Voxels", "gone.py: no such file"),
        ("my models/mine.py:Voxel", "no class called Voxel, only Voxels, Whole"),
        ("my models/mine.py", "FILE.py:CLASS"),
    ],
)
def test_a_model_that_is_not_there(nerfkit, name, words):
    assert words in nerfkit("train", *FLAGS, "--model", name, status=2).err


def test_a_built_in_run_takes_no_other_model(nerfkit, train):
    train()
    assert "built-in nerf model" in nerfkit("eval", "logs/run", *MODEL, status=2).err


def variant(base=Voxels, **members):
    return type("Variant", (base,), members)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (nn.Linear, "without arguments"),
        (dict, "not a torch.nn.Module"),
        (3, "must be a name"),
        (variant(forward=lambda self, points, directions: points), r"must give \[N\] densities"),
        (Voxels().double(), "float32"),
        (Voxels().requires_grad_(False), "no parameter"),
        (variant(Whole, near=1.0), "`near` itself"),
        (variant(Whole, get_outputs=lambda self, batch: batch.origins), "must give a RayOutput"),
        (variant(Whole, get_param_groups=lambda self: [{"params": [], "eps": 1}]), "not eps"),
        (
            variant(Whole, after_step=lambda self, step: setattr(self, "gain", nn.Parameter(self.gain + 1))),
            "in place",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_trained_is_told_why(model, words):
    with pytest.raises((api.InputError, api.RunError), match=words):
        fit(model)


def test_a_model_may_have_methods_called_render_and_render_rays(tmp_path):
    class Helpful(Whole):
        def render_rays(self, origins, directions, background):
            return api.render_field(
                self, origins, directions, self.near, self.far, samples=8, background=background
            )

        def render(self, batch):
            return self.render_rays(batch.origins, batch.directions, batch.background)

        def get_outputs(self, batch):
            return self.render(batch)

    run = api.fit("builtin:tiny", model=Helpful, N_iters=2, N_rand=64, device="cpu")
    camera = run.cameras()[0]
    expected = run.field.render_rays(*camera.rays(), 1.0).colour
    torch.testing.assert_close(run.render(camera).colour, expected)
    assert (run.path / "final.png").exists()
