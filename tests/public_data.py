"""Other people's scenes, weights and recordings, which the `real_data` tests read and a clone does not include.

`python -m tests.public_data` names what is absent, and fails for it under CI=true. `.ci/run` calls it before
anything is installed, so it imports only the standard library.
"""

import os
import sys
from pathlib import Path

ROOT = Path(
    os.environ.get("NERFKIT_TEST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
).resolve()
FOLDERS = "Easyship", "lego", "lego_weights", "fern", "fox", "can", "splats", "nvidia_smi"


def is_required():
    return os.environ.get("CI") == "true"


def absent_folders():
    return [name for name in FOLDERS if not (ROOT / name).is_dir()]


def describe_absence():
    return (
        f"The public data in {ROOT} lacks {', '.join(absent_folders())}.\n"
        'NERFKIT_TEST_DATA names that folder, and "Public data" in docs/development.md says how to fill it.'
    )


def main():
    if not absent_folders():
        return
    if is_required():
        sys.exit(f"{describe_absence()}\nUnder CI=true, the tests that need it may not be skipped.")
    print(f"{describe_absence()}\nThe tests that need it are skipped.")


if __name__ == "__main__":
    main()
