"""What a release owes to later ones. `python -m tests.release` records it in `tests/released/`.

It only adds: lines to the public surface, and whichever stored files the present format versions lack.
"""

import contextlib
import os
import tempfile
from unittest import mock

from nerfkit.runs import checkpoint, folder
from nerfkit.watch import saved_benchmark
from tests.promises.observing import RELEASED
from tests.promises.storing import store
from tests.promises.surface import PARTS, SURFACE


@contextlib.contextmanager
def _scratch():
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch.dict(os.environ, NERFKIT_STATE=scratch),
    ):
        yield


if __name__ == "__main__":
    with _scratch():
        store(
            RELEASED
            / f"run{folder.VERSION}-checkpoint{checkpoint.VERSION}-baselines{saved_benchmark.VERSION}"
        )
    lines = set(SURFACE.read_text().splitlines())
    for part in PARTS:
        with _scratch():
            lines.update(part())
    SURFACE.write_text("".join(f"{line}\n" for line in sorted(lines)))
