"""TensorBoard logs, for `--tensorboard`."""

import importlib
import io
import logging
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from nerfkit.files import append
from nerfkit.watch.records import Sample

log = logging.getLogger(__name__)


class Board:
    """Writes TensorBoard logs to a folder, or nothing without one.

    torch's SummaryWriter is not used: one failed write kills its thread, and then raises in ours.
    """

    def __init__(self, folder: Path | None = None, step: int = 0) -> None:
        if folder:  # import now, so that a broken installation fails before training starts
            importlib.import_module("torch.utils.tensorboard")
        name = f"events.out.tfevents.{time.time():.0f}.{socket.gethostname()}.{os.getpid()}.{step}"
        self._path = folder and folder / name
        self._first_step = step
        self._is_started = self._has_failed = False

    def scalars(self, group: str, values: Mapping[str, Any], step: int) -> None:
        if self._path:
            from torch.utils.tensorboard.summary import scalar

            numbers = [k for k, v in values.items() if isinstance(v, int | float) and not isinstance(v, bool)]
            self._write([scalar(f"{group}/{name}", values[name]) for name in numbers], step)

    def sensors(self, sample: Sample | None, step: int) -> None:
        if self._path and sample:
            self.scalars("host", asdict(sample.host), step)
            for index, gpu in enumerate(sample.gpus):
                self.scalars(f"gpu{index}", asdict(gpu), step)

    def image(self, name: str, image: np.ndarray, step: int) -> None:
        if self._path:
            from torch.utils.tensorboard import summary

            self._write([summary.image(name, image, dataformats="HWC")], step)

    def _write(self, summaries: list[Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        assert self._path
        events = [Event(step=step, summary=each) for each in summaries]
        if not self._is_started:
            # The start of a session hides what a crashed run logged after its checkpoint.
            start = Event(step=self._first_step + 1, session_log=SessionLog(status=SessionLog.START))
            events = [Event(file_version="brain.Event:2"), start, *events]
        writer = RecordWriter(records := io.BytesIO())
        for event in events:
            event.wall_time = time.time()
            writer.write(event.SerializeToString())
        try:
            append(self._path, records.getvalue())
            self._is_started = True
            self._has_failed = False
        except OSError as error:
            if not self._has_failed:
                log.warning("%s. Training goes on, and TensorBoard will have a gap.", error)
            self._has_failed = True
