"""One step of the hash model's training."""

import dataclasses
import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from nerfkit.config.models import HASH_RATE
from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.errors import InputError, RunError
from nerfkit.kernels import Backend, Draw, Ledger, huge_zeros, key_of
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.occupancy import Occupancy
from nerfkit.render.upkeep import Upkeep
from nerfkit.train.hashgrid import recipe
from nerfkit.train.hashgrid.bounds import Scale, lay_out, tint_for
from nerfkit.train.hashgrid.focus import Focus
from nerfkit.train.hashgrid.health import Floors
from nerfkit.train.poses import PoseRefiner
from nerfkit.train.schedule import Schedule
from nerfkit.train.step import PROBES, SKIPPED, Errors, Skips, step_random

log = logging.getLogger(__name__)

_LEAST_RAYS, _LEAST_SAMPLES_A_RAY = 16, 0.25  # the second keeps rays that all miss from swelling a batch
_MOST_RESTARTS = 3
_GRACE_STEPS = 150  # by which a sound model has learnt something
_CLEARLY_BETTER, _RELAPSE = 0.6, 5.0  # factors on an error
_POSES_AFTER, _POSES_EVERY = 100, 4  # steps


@dataclasses.dataclass
class _Course:
    """The numbers that carry over from step to step."""

    age: float = 0  # steps since the model was fresh
    next_round: float = recipe.round_length(0)  # by age
    samples_a_ray: float = 4.0
    error: float = 0.0  # recent
    restarts: float = 0
    rate_limit: float = math.inf  # set by a restart
    best: float = math.inf  # the least error, once the model has been worth keeping


class HashStepper:
    def __init__(self, model: HashModel, backend: Backend, store: PixelStore, settings: Settings) -> None:
        self.model, self.backend = model, backend
        self._store, self._settings, self._schedule = store, settings, Schedule(settings.train)
        self._warned, self._skips = False, Skips(backend)
        self._batch_scale = backend.team.poll(recipe.batch_scale(backend))[0]
        self.refiner: PoseRefiner | None = None
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        self.between: Callable[[], None] = lambda: None

    def start(self, state: dict[str, Tensor]) -> None:
        model, device = self.model, self.backend.device
        if is_fresh := model.occupancy is None:
            self._scale, self._upkeep = lay_out(model, self._store, self._settings)
        assert model.occupancy is not None
        self._focus, self._tint = Focus(self._store), tint_for(self._store)
        self._floors = Floors.of(self._store, self._tint)
        self._forces = torch.zeros(
            len(self._store.cameras) * self._settings.train.refine_poses, 6, dtype=torch.float64
        )
        table, weights = model.field.table, model.field.weights
        is_sharded = self._settings.compute.shard_optimizer
        self._owned = self.backend.team.share(len(table)) if is_sharded else range(len(table))
        self._moments = {
            "table": huge_zeros(len(self._owned), 2, table.shape[1]).to(device),
            "weights": weights.new_zeros(2, len(weights)),
        }
        self._course = _Course()
        if not is_fresh:
            self._restore(state)
        if self._settings.train.refine_poses or "poses.refined" in state:
            self.refiner = PoseRefiner(self._store.cameras, self._scale.distance, state)
            self.refiner.write_into(self._focus.pictures.cameras)
        self._tracer = self.backend.tracer(model.field.net())
        if is_fresh:
            self._grow_finer()
        elif not model.occupancy.cells.any():
            log.warning(
                "The checkpoint's occupancy grid is empty, so it is filled again from the scene's bounds."
            )
            self._upkeep = Upkeep(self._upkeep.bounds)
            model.occupancy = self._upkeep.grid()
        self._enter()

    def state(self) -> dict[str, Tensor]:
        course = {key: torch.tensor(value, dtype=torch.float64) for key, value in vars(self._course).items()}
        self._settle()
        moments, entries = dict(self._moments), len(self.model.field.table)
        if len(self._owned) < entries:
            moments["table"] = self.backend.team.whole(moments["table"], entries)
        groups = {"course": course, "bounds": self._upkeep.bounds.state(), "adam": moments}
        state = {f"{group}.{name}": part for group, parts in groups.items() for name, part in parts.items()}
        state |= {
            "scale": torch.tensor(self._scale, dtype=torch.float64),
            "forces": self.backend.team.sum_(self._forces.clone()),
        }
        state |= self.refiner.state() if self.refiner else {}
        return state | {"life": self._upkeep.life, "focus": self._focus.state()}

    def _restore(self, state: dict[str, Tensor]) -> None:
        def group(name: str) -> dict[str, Tensor]:
            return {key.partition(".")[2]: part for key, part in state.items() if key.startswith(f"{name}.")}

        try:
            self._course = _Course(**{key: float(value) for key, value in group("course").items()})
            bounds = Occupancy.from_state(group("bounds")).to(self.backend.device)
            self._upkeep = Upkeep(bounds, state["life"].to(self.backend.device, torch.uint8))
            self._upkeep.grid()  # fails unless the two fit
            self._moments["table"].copy_(state["adam.table"][self._owned.start : self._owned.stop])
            self._moments["weights"].copy_(state["adam.weights"])
            self._focus.restore(state["focus"])
            self._scale = Scale(*state["scale"].tolist())
            if state["forces"].shape == self._forces.shape and self.backend.team.leads:
                self._forces.copy_(state["forces"])
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the checkpoint's training state is damaged ({error})") from None

    def step(self, step: int, elapsed: float) -> Errors:
        course, train, work = self._course, self._settings.train, self.backend.work
        age = int(course.age)
        samples = self._settings.hash.batch_samples or recipe.batch_samples(age) * self._batch_scale
        rays = max(_LEAST_RAYS, round(samples * train.accumulate / course.samples_a_ray))
        draw = Draw(key_of(train.seed, step), rays, self._tint, self._tighten, train.accumulate)
        progress = self._schedule.progress(step, elapsed)
        rates = recipe.rates(min(train.lrate, course.rate_limit), age, progress, train.refine_poses)
        with self.phase("learning"):
            rates = rates._replace(clip=train.grad_clip or math.inf)
            error, kept, traced = self._tracer.learn(self._focus.source, self._ledger, draw, rates, work)
        work.rays += len(self.backend.team.share(rays))
        if self._skips.too_many(step, skipped := not math.isfinite(error)):
            self._recover(step, "the loss has stayed not finite")
        if skipped:
            return SKIPPED

        course.age += 1
        course.error += max(0.1, 1 / course.age) * (error - course.error)
        course.samples_a_ray += 0.3 * (max(kept / traced, _LEAST_SAMPLES_A_RAY) - course.samples_a_ray)
        if train.refine_poses and course.age % _POSES_EVERY == 0:
            with self.phase("poses"):
                self._refine(progress)
        if course.age >= course.next_round:
            with self.phase("occupancy"):
                self._round(step, progress)
        return Errors(error, error)

    def _settle(self) -> None:
        """Take in what the card and the other ranks have found."""
        self._tracer.settle()
        self.backend.team.max_(self._upkeep.life)

    def _refine(self, progress: float) -> None:
        self._tracer.settle()
        forces = self.backend.team.sum_(self._forces).numpy()
        if self.refiner and self._course.age > _POSES_AFTER:
            self.refiner.step(forces, self.model.contraction[:3].cpu().numpy(), progress)
            self.refiner.write_into(self._focus.pictures.cameras)
        forces[:] = 0

    def _round(self, step: int, progress: float) -> None:
        course, random = self._course, step_random(self._settings.train.seed, PROBES, step)
        course.next_round += recipe.round_length(int(course.age))
        marching = self.model.marching(training=True)
        grow = not marching.radius or recipe.may_grow(course.age, progress)
        self._settle()
        self._upkeep.age(self._tracer, marching, random, self.backend.work, grow, self.backend.team)
        self._focus.deal()
        self._grow_finer()
        if not self._enter().cells.any():
            self._recover(step, "the model has lost all its density")
        elif course.age >= _GRACE_STEPS:
            self._judge(step)

    def _judge(self, step: int) -> None:
        """A rate above the default is under suspicion. At the default, starting again would change nothing."""
        course, floors = self._course, self._floors
        if min(self._settings.train.lrate, course.rate_limit) > HASH_RATE:
            if course.error > (floors.flat if course.best == math.inf else _RELAPSE * course.best):
                self._recover(step, "the model has collapsed")
                return
        elif course.error > _CLEARLY_BETTER * floors.blank:
            if not self._warned:
                self._warned = True
                log.warning(
                    "At step %d the model is hardly better than a blank picture. If it stays so, check "
                    "--fov_x, --camera_axes, --near, --far and --lrate.",
                    step + 1,
                )
            return
        course.best = min(course.best, course.error)

    def _grow_finer(self) -> None:
        """Bring the spacing and the grid up to date."""
        model, upkeep = self.model, self._upkeep
        spacing = recipe.spacing(int(self._course.age), self._scale)
        if recipe.wants_finer_cells(upkeep.side, upkeep.life.numel(), spacing):
            upkeep.refine()
        model.spacing, model.occupancy = model.spacing.new_tensor(spacing), upkeep.grid()

    def _enter(self) -> Occupancy:
        """Train in the model's grid from now on."""
        grid = self.model.occupancy
        assert grid is not None
        marching = self.model.marching(training=True)
        self._tracer.enter(grid.cells, marching)
        self._tighten = recipe.tighten(marching.spacing, self._scale) if marching.radius else 0.0
        self._ledger = Ledger(**self._moments, life=self._upkeep.life, forces=self._forces)
        return grid

    def _recover(self, step: int, fault: str) -> None:
        """Start again with a lower rate, unless that would throw away a model that was good."""
        course, train = self._course, self._settings.train
        self._tracer.settle()
        if course.best < math.inf or course.restarts >= _MOST_RESTARTS:
            advice = (
                "a lower --lrate" if train.lrate > HASH_RATE else "--fov_x, --camera_axes, --near or --far"
            )
            raise RunError(f"at step {step + 1} {fault}. Earlier checkpoints are intact. Try {advice}")
        rate = min(min(train.lrate, course.rate_limit) / 3, HASH_RATE)
        log.warning("At step %d %s, so it starts again with a learning rate of %g.", step + 1, fault, rate)
        self._course = _Course(restarts=course.restarts + 1, rate_limit=rate)
        self._upkeep, self._focus = Upkeep(self._upkeep.bounds), Focus(self._store)
        if self.refiner:
            self.refiner = PoseRefiner(self._store.cameras, self._scale.distance, {})
        self._forces.zero_()
        self.model.field.randomise(train.seed + int(self._course.restarts))
        for moments in self._moments.values():
            moments.zero_()
        self._grow_finer()
        self._enter()
