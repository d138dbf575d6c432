"""nerfkit installed outside its checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import SMALL

ROOT = Path(__file__).parents[1]


def call(*command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0 or "doctor" in command, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.extra("hatchling")
@pytest.mark.program("git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_a_shipped_config_and_runs_doctor_and_report(tmp_path, source):
    # A repository of what is in the checkout now, committed or not.
    for name in call("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("copy", name))
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
        call("git", "-C", "copy", *words.split())
    pip = (sys.executable, "-m", "pip")
    alone = ("--no-deps", "--no-build-isolation", "--no-index")
    origin = f"git+{(tmp_path / 'copy').as_uri()}"
    if source == "wheel":
        call(*pip, "wheel", *alone, "./copy")
        origin = next(Path().glob("*.whl"))
    call(*pip, "install", *alone, "--target", "site", origin)
    shutil.rmtree("copy")

    def nerfkit(*arguments):
        return call(sys.executable, "site/bin/nerfkit", *arguments, PYTHONPATH=str(tmp_path / "site"))

    assert str(tmp_path) in call(
        sys.executable, "-c", "import nerfkit; print(nerfkit.__file__)", PYTHONPATH=str(tmp_path / "site")
    )
    assert "Finished at step 4" in nerfkit(
        "train", "--config", "configs/easyship.txt", *SMALL, "--backend", "reference"
    )
    assert "findings" in json.loads(nerfkit("doctor", "--json"))
    assert Path(nerfkit("report", "logs/run").strip()).exists()
    files = {path.name for path in Path("site/nerfkit").rglob("*")}
    assert files >= {"py.typed", "explorer.js", *(path.name for path in (ROOT / "configs").iterdir())}
