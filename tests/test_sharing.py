"""What is passed on holds no path and nothing of the photos, and stands on its own."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch

import nerfkit as api
from nerfkit.files import public_name
from nerfkit.text import markdown_cell
from tests.helpers import SMALL, checkpoint_of, names, write_scene

SECRET = "alice-private"
CROP = {"centre": [0, 0, 0], "size": [1, 1, 1]}


@pytest.fixture
def private_run(nerfkit, trained, tmp_path):
    """A run whose scene, folder and first weights all lie in a folder that names the user."""
    home = tmp_path / "home" / SECRET
    shutil.copy(checkpoint_of(trained("nerf")), write_scene(home / "scene") / "start.safetensors")
    places = "--datadir", home / "scene", "--basedir", home, "--ft_path", home / "scene" / "start.safetensors"
    nerfkit("train", *SMALL, *places, "--calibrate", "off", "--N_iters", 301, "--viewer_host", SECRET)
    return home / "run"


def test_nothing_that_is_passed_on_names_a_folder(nerfkit, private_run, trained, tmp_path):
    nerfkit("export", private_run, "--out", "out/a.safetensors")
    nerfkit("export", private_run, "--out", "out/a.tar", "--steps", 0)
    api.load_run(private_run).save("out/b.safetensors")
    nerfkit("report", private_run, "--out", "out/one.html")
    twin = shutil.copytree(trained("hash"), "run")
    printed = nerfkit("report", private_run, twin, "--out", "out/two.html", "--json").out
    table = nerfkit("eval", private_run, private_run, "--out", tmp_path / "out" / "scores").out
    table = "".join(line for line in table.splitlines() if line.startswith("|"))

    files = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    for name, content in (files | {"JSON": printed.encode(), "table": table.encode()}).items():
        assert content and SECRET.encode() not in content and tmp_path.name.encode() not in content, name
    assert "datadir = scene" in Path("out/one.html").read_text()
    for name in ("a", "b"):
        assert not [key for key in safetensors.torch.load_file(f"out/{name}.safetensors") if "thumb" in key]


def test_a_report_quotes_a_compilers_error_without_the_home_folder(nerfkit, trained, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/home", SECRET))
    telemetry = shutil.copytree(trained("nerf"), Path("run")) / "telemetry.jsonl"
    session, *samples = telemetry.read_text().splitlines()
    failed = json.loads(session) | {"fallback": f"gcc failed on {Path.home() / 'launcher.c'}"}
    telemetry.write_text("\n".join([json.dumps(failed), *samples]))
    page = Path(nerfkit("report", "run").out.strip()).read_text("utf-8")
    assert "launcher.c" in page and SECRET not in page


def test_a_compact_checkpoint_is_scored_where_it_was_made_and_elsewhere_with_its_scene(
    nerfkit, private_run, monkeypatch
):
    nerfkit("export", private_run, "--out", "a.safetensors")
    here = json.loads(nerfkit("eval", "a.safetensors", "--json").out)
    monkeypatch.setattr("nerfkit.runs.sharing.cache_dir", lambda: Path("another machine"))
    assert "pass --datadir" in nerfkit("eval", "a.safetensors", status=2).err
    there = nerfkit("eval", "a.safetensors", "--json", "--datadir", private_run.parent / "scene").out
    assert json.loads(there)["psnr"] == here["psnr"] > 15


def test_a_compact_checkpoint_carries_its_crop(nerfkit, trained):
    def frame(run, *flags):
        nerfkit("render", run, "--path", "val", "--size", 16, "--out", "a.png", *flags)
        return Path("a.png").read_bytes()

    run = shutil.copytree(trained("nerf"), Path("run"))
    whole = frame(run)
    (run / "crop.json").write_text(json.dumps(CROP))
    cropped = frame(run)
    nerfkit("export", run, "--out", "a.safetensors")
    shutil.rmtree(run)
    assert frame("a.safetensors") == cropped != whole == frame("a.safetensors", "--crop", "off")
    nerfkit("train", *SMALL, "--ft_path", "a.safetensors", "--N_iters", 0)
    assert frame("logs/run") == whole


def test_an_export_neither_replaces_another_runs_checkpoint_nor_takes_its_crop(nerfkit, trained):
    nerfkit("export", trained("hash"), "--out", "a.safetensors")
    Path("a.crop.json").write_text(json.dumps(CROP))
    before = Path("a.safetensors").read_bytes()
    assert "another run's" in nerfkit("export", trained("nerf"), "--out", "a.safetensors", status=2).err
    assert Path("a.safetensors").read_bytes() == before
    assert "a.crop.json stays" in nerfkit("export", trained("hash"), "--out", "a.safetensors").err
    Path("a.safetensors").unlink()
    assert "a.crop.json" in nerfkit("export", trained("nerf"), "--out", "a.safetensors", status=2).err


def test_checkpoints_of_one_step_are_scored_into_folders_of_their_own(nerfkit, train):
    for seed, name in enumerate("ab"):
        train("--seed", seed, "--expname", name)
        nerfkit("export", f"logs/{name}", "--out", f"out/{name}.safetensors")
    scores = json.loads(nerfkit("eval", "out/a.safetensors", "out/b.safetensors", "--json").out)["runs"]
    assert names("out") == ["a.eval_val_000004", "a.safetensors", "b.eval_val_000004", "b.safetensors"]
    assert [json.loads(Path(each["out"], "scores.json").read_text()) for each in scores] == scores
    assert scores[0]["psnr"] != scores[1]["psnr"]


@pytest.mark.parametrize(
    ("path", "public"),
    [
        ("/home/alice/logs/run", "run"),
        (r"C:\Users\alice\run", "run"),
        (r"\\server\share\alice\run", "run"),
        ("../../home/alice/run", "run"),
        ("logs/run", "logs/run"),
    ],
)
def test_a_public_name(path, public):
    assert public_name(path) == public


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("r_0", "r_0"),
        ("a|b", r"a\|b"),
        ("<img src=x>", r"\<img src=x\>"),
        ("[a](b) *c* `d` _e_", r"\[a\](b) \*c\* \`d\` \_e\_"),
        ("a\\|", r"a\\\|"),
        ("two\nlines\x1b", r"two\\nlines\\x1b"),
    ],
)
def test_a_markdown_cell_shows_its_text(text, cell):
    assert markdown_cell(text) == cell


def test_a_name_cannot_break_the_table(nerfkit, trained):
    run = shutil.copytree(trained("nerf"), "[a] & b" if sys.platform == "win32" else "[a] | b")
    rows = [line for line in nerfkit("eval", run, run).out.splitlines() if line.startswith("|")]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1 and r"\[a\]" in rows[2]
