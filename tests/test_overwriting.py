"""No output replaces a user's data, and none is left stale."""

import json
import shutil
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from nerfkit.outputs.layers import write_png
from nerfkit.outputs.renderer import Renderer
from tests.captures import ring, write_llff, write_transforms
from tests.helpers import contents, names

MESH = "--resolution", 16, "--views", 4, "--crop", "off"
needs_mesh = [pytest.mark.extra("skimage"), pytest.mark.extra("trimesh")]
OUTPUTS = [
    ("a.png", ("render", "run", "--size", 8, "--layers", "colour,depth", "--out")),
    ("a.mp4", ("render", "run", "--size", 8, "--frames", 2, "--layers", "colour,depth", "--out")),
    ("a.gif", ("render", "run", "--size", 8, "--frames", 2, "--out")),
    ("a.txt", ("report", "run", "--out")),
    ("a.safetensors", ("export", "run", "--out")),
    ("a.tar", ("export", "run", "--steps", 0, "--out")),
    ("cameras.png", ("check", "builtin:tiny", "--draw")),
    *(
        pytest.param(f"a.{kind}", ("export", "run", *MESH, "--out"), marks=needs_mesh)
        for kind in ("glb", "ply", "obj")
    ),
]


@pytest.fixture
def run(trained):
    return shutil.copytree(trained("nerf"), Path("run"))


@pytest.mark.parametrize(("name", "command"), OUTPUTS)
def test_a_command_replaces_its_own_output_and_no_other_file(nerfkit, run, name, command):
    mine = iio.imwrite("<bytes>", np.zeros((4, 4, 3), np.uint8), extension=".png")
    Path(name).write_bytes(mine)
    assert f"{name}: this is not an earlier output" in nerfkit(*command, name, status=2).err
    assert Path(name).read_bytes() == mine
    Path(name).write_bytes(b"")  # as `mktemp` leaves it
    nerfkit(*command, name)
    written = names(".")
    assert not nerfkit(*command, name).err and names(".") == written and Path(name).stat().st_size


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "args.txt", "crop.json", "final.png", "checkpoints/step_000300.safetensors"]
)
def test_a_report_is_not_written_over_a_runs_files(nerfkit, run, name):
    before = contents(run)
    assert name in nerfkit("report", run, "--out", run / name, status=2).err and contents(run) == before


def test_an_export_cannot_become_a_runs_newest_checkpoint(nerfkit, run):
    out = run / "checkpoints" / "step_999999.safetensors"
    assert "the run's own records" in nerfkit("export", run, "--out", out, status=2).err and not out.exists()


@pytest.mark.parametrize(
    "out",
    [
        "scene/val",
        "link",
        "other/images",
        "other/images/new.png",
        "llff/images_2",
        "llff/images_4",
        "made/images",
    ],
)
def test_no_picture_goes_among_any_scenes_photos(nerfkit, run, scene_folder, out):
    Path("link").symlink_to(scene_folder / "val")
    write_transforms(Path("other"), ring(3))
    write_llff(Path("llff"), ring(3), "images_2")
    # These photos are nerfkit's own renders, which it would otherwise replace.
    for path in write_transforms(Path("made"), ring(3)).glob("images/*"):
        write_png(path, iio.imread(path))
    before = contents(".")
    assert "scene's own images" in nerfkit("render", run, "--frames", 1, "--out", out, status=2).err
    assert contents(".") == before


def test_a_shorter_path_leaves_no_stale_frames_and_the_users_files_stay(nerfkit, run):
    render = "render", run, "--size", 8, "--out", "out"
    nerfkit(*render, "--frames", 10, "--layers", "colour,depth")
    Path("out/notes.png").write_text("mine")
    nerfkit(*render, "--frames", 2, "--layers", "colour,depth")
    assert names("out") == ["000.png", "001.png", "depth", "notes.png"]
    assert names("out/depth") == ["000.npy", "000.png", "001.npy", "001.png"]
    assert "depth is left as it was" in nerfkit(*render, "--frames", 1).err

    iio.imwrite("out/050.png", np.zeros((4, 4), np.uint8))
    assert "050.png" in nerfkit(*render, "--frames", 1, status=2).err and "000.png" in names("out")


def test_scores_have_only_their_own_renders_beside_them(nerfkit, run):
    nerfkit("eval", run, "--split", "train", "--sheets", "--out", "out")
    nerfkit("eval", run, "--split", "val", "--out", "out")
    assert names("out") == ["r_0.png", "r_1.png", "r_2.png", "r_3.png", "scores.json", "sheets"]
    assert names("out/sheets") == []
    Path("out/scores.json").write_text(json.dumps({"mine": 1}))
    assert "scores.json: this is not" in nerfkit("eval", run, "--out", "out", status=2).err


@pytest.mark.extra("skimage")
@pytest.mark.extra("trimesh")
@pytest.mark.parametrize("kind", ["glb", "ply", "obj"])
def test_another_programs_mesh_stays_where_it_is(nerfkit, run, kind):
    import trimesh

    trimesh.creation.box().export(f"a.{kind}")
    before = contents(".")
    assert "not an earlier output" in nerfkit("export", run, *MESH, "--out", f"a.{kind}", status=2).err
    assert contents(".") == before


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "run", "--sheets", "--out", "out"),
        ("render", "run", "--path=train", "--frames", 4, "--layers", "colour,normals", "--out", "out"),
        ("render", "run", "--path=train", "--frames", 9, "--layers", "colour,depth", "--out", "out/a.mp4"),
        ("train", "--config", "run", "--render_only", "--render_test", "--testskip", 1),
    ],
    ids=["eval", "frames", "video", "render_only"],
)
def test_an_interrupted_command_loses_neither_the_earlier_results_nor_the_new(
    nerfkit, run, monkeypatch, command
):
    nerfkit(*command)
    before, usual = contents("."), Renderer.render
    calls = iter(range(6 if "out/a.mp4" in command else 2))  # the depth's colours take four

    def interrupted(*arguments, **keywords):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return usual(*arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(Renderer, "render", interrupted)
        nerfkit(*command, status=130)
    after = contents(".")
    assert after | before == after and any(path.suffix == ".png" for path in after.keys() - before.keys())
    nerfkit(*command)
    assert contents(".").keys() == after.keys()
