"""One step of the classic model's training."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from nerfkit.cameras.rays import Rays
from nerfkit.config.settings import TrainSettings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import RunError
from nerfkit.kernels import Backend
from nerfkit.render.classic import ClassicModel, Draws
from nerfkit.train.classic.batches import Batches
from nerfkit.train.classic.skipping import set_up_skipping
from nerfkit.train.poses import PoseRefiner
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import SAMPLES, Errors, step_random

log = logging.getLogger(__name__)

_DEAD_STEPS = 20  # steps in which a network has no density anywhere before it is given some
_POSES_AFTER = 200  # steps, in which a rough scene forms for the poses to be held against


class ClassicStepper:
    """The optimiser, the batches and the occupancy of a model that is being trained."""

    def __init__(
        self, model: ClassicModel, backend: Backend, store: PixelStore, train: TrainSettings
    ) -> None:
        if train.refine_poses and not backend.is_reference:
            log.info(
                "Refining poses needs gradients that the tuned kernels leave out, so the networks run in plain torch."
            )
            backend = backend.with_point_gradients()
        self.model, self.backend = model, backend
        self.refiner: PoseRefiner | None = None
        self._store, self._train, self._batches = store, train, Batches(store, train)
        fused = not backend.is_reference and backend.device.type != "mps"
        self._adam = torch.optim.Adam(model.parameters(), train.lrate, fused=fused or None)
        # Gradients of a mean over a batch underflow float16 unless the loss is scaled up.
        self._scaler = torch.amp.GradScaler(backend.device.type, enabled=backend.precision == "fp16")
        self._generator = torch.Generator(backend.device)
        self._dead_for = [0] * len(model.fields)
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext

    def start(self, state: dict[str, Tensor]) -> None:
        moments = {
            index: {part: state[f"adam.{name}.{part}"] for part in ("step", "exp_avg", "exp_avg_sq")}
            for index, (name, _) in enumerate(self.model.named_parameters())
            if f"adam.{name}.step" in state
        }
        self._adam.load_state_dict(
            {"state": moments, "param_groups": self._adam.state_dict()["param_groups"]}
        )
        if "loss_scale" in state and self._scaler.is_enabled():
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": float(state["loss_scale"])})
        if "dead_for" in state:
            self._dead_for = state["dead_for"].tolist()
        if self._train.refine_poses or "poses.refined" in state:
            cameras = self._store.cameras
            self.refiner = PoseRefiner(cameras, self.model.subject.distance, state)
            self.refiner.write_into(self._batches.cameras)
        self._pruner = set_up_skipping(self.model, self._store, self.backend, state.get("quiet"))

    def state(self) -> dict[str, Tensor]:
        state = {
            f"adam.{name}.{part}": tensor
            for name, parameter in self.model.named_parameters()
            for part, tensor in self._adam.state.get(parameter, {}).items()
        }
        state["dead_for"] = torch.tensor(self._dead_for)
        state |= self.refiner.state() if self.refiner else {}
        if self._scaler.is_enabled():
            state["loss_scale"] = torch.tensor(self._scaler.get_scale())
        return state | ({"quiet": self._pruner.quiet} if self._pruner else {})

    def step(self, step: int, elapsed: float) -> Errors:
        schedule = Schedule(self._train)
        errors = self.descend(step, schedule.learning_rate(step, elapsed), schedule.cropped(step, elapsed))
        if self._train.refine_poses and step >= _POSES_AFTER:
            self._refine(schedule.progress(step, elapsed))
        return errors

    def _refine(self, progress: float) -> None:
        (rays, images), refiner = self._traced, self.refiner
        if refiner is None or rays.origins.grad is None or rays.directions.grad is None:
            return
        push, along = (
            part.cpu().double() / self._scaler.get_scale()
            for part in (rays.origins.grad, rays.directions.grad)
        )
        origins, directions = (part.detach().cpu().double() for part in rays)
        each = torch.cat(
            [push, torch.linalg.cross(origins, push) + torch.linalg.cross(directions, along)], dim=1
        )
        forces = each.new_zeros(len(refiner.poses), 6).index_add_(0, torch.from_numpy(images), each)
        refiner.step(forces.numpy(), np.zeros(3), progress)
        refiner.write_into(self._batches.cameras)

    def descend(self, step: int, learning_rate: float, cropped: bool) -> Errors:
        device, count = self.backend.device, self._train.N_rand
        self.backend.work.rays += count
        with self.phase("input"):
            rays, targets, images = self._batches.batch(step, cropped)
            rays = Rays(
                *(part.contiguous().to(device).requires_grad_(self._train.refine_poses) for part in rays)
            )
            self._traced, rays, targets = (rays, images), self.model.space.rays(rays), targets.to(device)
            self._generator.manual_seed(int(step_random(self._train.seed, SAMPLES, step).integers(1 << 63)))
            draws = self.model.draw(count, self._generator)
            if self._pruner:
                draws = draws._replace(scouts=self._pruner.scouts(count, step))

        errors, alive = self._gradients(rays, targets, draws)
        if not math.isfinite(sum(errors)):
            raise RunError(f"the loss at step {step + 1} is not finite. Try a lower --lrate")

        with self.phase("optimiser"):
            if alive:  # else every ray missed, and there is no gradient
                self._adam.param_groups[0]["lr"] = learning_rate
                self._scaler.step(self._adam)
                self._scaler.update()
            for level, has_density in alive.items():
                self._revive(level, bool(has_density), step + 1)
            if self._pruner and not cropped:
                self._pruner.finish_step(step + 1, count)
        return Errors(sum(errors), errors[-1])

    def _gradients(self, rays: Rays, targets: Tensor, draws: Draws) -> tuple[list[float], dict[int, Tensor]]:
        """Each network's mean squared error, and whether each that was asked had any density."""
        model = self.model
        self._adam.zero_grad()
        squares = ((model.background - targets) ** 2).repeat(len(model.fields), 1, 1)  # [levels, R, 3]
        alive: dict[int, Tensor] = {}
        pieces = model.pieces(rays, self.backend, draws)
        while True:
            with self.phase("forward"):
                piece = next(pieces, None)
            if piece is None:
                return squares.mean(dim=(1, 2)).tolist(), alive
            with self.phase("backward"):
                square = (piece.colour - targets[piece.rays]) ** 2
                self._scaler.scale(square.sum() / targets.numel()).backward(
                    retain_graph=self._train.refine_poses
                )
            squares[piece.level, piece.rays] = square.detach()
            alive[piece.level] = piece.density.any() | alive.get(piece.level, False)
            if self._pruner:
                self._pruner.observe(rays, piece)

    def _revive(self, level: int, has_density: bool, step: int) -> None:
        """A ReLU density that is zero everywhere has no gradient, and would stay so for ever."""
        self._dead_for[level] = 0 if has_density else self._dead_for[level] + 1
        if self._dead_for[level] >= _DEAD_STEPS:
            name = ("coarse", "fine")[level]
            log.warning(
                "By step %d the %s network had lost all its density, so it gets fresh fog.", step, name
            )
            self.model.fields[level].reset_density()
            self._dead_for[level] = 0
