"""TensorBoard logs, for `--tensorboard`."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.watch.records import Sample


class Board:
    """A board writes TensorBoard logs to a folder, or nothing if it has no folder."""

    def __init__(self, folder: Path | None = None, step: int = 0) -> None:
        self._writer: Any = None
        if folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            # What a crashed run logged after its checkpoint is hidden.
            self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)

    def scalars(self, group: str, values: Mapping[str, Any], step: int) -> None:
        for name, value in values.items() if self._writer else ():
            if isinstance(value, int | float) and not isinstance(value, bool):
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def sensors(self, sample: Sample | None, step: int) -> None:
        if self._writer and sample:
            self.scalars("host", asdict(sample.host), step)
            for index, gpu in enumerate(sample.gpus):
                self.scalars(f"gpu{index}", asdict(gpu), step)

    def image(self, name: str, image: np.ndarray, step: int) -> None:
        if self._writer:
            self._writer.add_image(name, image, step, dataformats="HWC")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
