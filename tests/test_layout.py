"""What docs/architecture.md says of the layout, where import-linter cannot check it."""

import ast
import collections
import re
import shutil
from pathlib import Path

import pytest

import nerfkit
from nerfkit.compute import sources
from nerfkit.models.registry import MODELS

ROOT = Path(nerfkit.__file__).parent
TREES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_bytes()) for path in ROOT.rglob("*.py")}


def test_a_models_name_chooses_it_only_where_models_are_chosen():
    naming = {
        name
        for name, tree in TREES.items()
        if any(isinstance(node, ast.Constant) and node.value in MODELS for node in ast.walk(tree))
    }
    allowed = (
        "models/registry.py",
        "cli/",
        "bench/",
        "reconstruct/",
        "runs/migrations.py",
        "models/hashgrid/settings.py",
        "models/splats/settings.py",
    )
    # The last two have their names as their titles in messages.
    assert "models/registry.py" in naming and not {name for name in naming if not name.startswith(allowed)}


def test_no_two_classes_share_a_name():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    # The public Camera and Scene wrap the inner ones.
    assert {name for name, count in collections.Counter(names).items() if count > 1} == {"Camera", "Scene"}


def test_the_docs_link_to_files_that_exist():
    project = Path(__file__).parents[1]
    for page in (project / "README.md", *project.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


@pytest.mark.parametrize(
    ("edited", "recompiles"),
    [
        ("models/hashgrid/kernels/cpu/fused.py", True),
        ("models/hashgrid/kernels/types.py", True),
        ("rays/kernels/types.py", True),
        ("compute/vectors.py", True),
        ("compute/random.py", True),
        ("cameras/lens.py", True),
        ("models/hashgrid/model.py", False),
        ("models/hashgrid/schedule.py", False),
        ("models/nerf/kernels/cpu/tiles.py", False),
    ],
)
def test_kernels_are_compiled_again_when_what_they_import_is_edited(
    tmp_path, monkeypatch, edited, recompiles
):
    shutil.copytree(
        ROOT, tmp_path / "nerfkit", ignore=shutil.ignore_patterns("__pycache__", "watch", "outputs")
    )
    monkeypatch.setattr(sources, "_ROOT", tmp_path)
    digest, package = sources.package_digest.__wrapped__, "nerfkit.models.hashgrid.kernels.cpu"
    before = digest(package)
    with (tmp_path / "nerfkit" / edited).open("a") as file:
        file.write("EDITED = True\n")
    assert (digest(package) != before) == recompiles
