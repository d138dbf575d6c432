"""The training that goes with each model."""

from nerfkit.config.settings import Settings
from nerfkit.data.pixels import PixelStore
from nerfkit.kernels import Backend
from nerfkit.render.hashgrid import HashModel
from nerfkit.render.models import Model
from nerfkit.train.classic.eager import EagerStepper
from nerfkit.train.classic.replayed import ReplayedStepper
from nerfkit.train.hashgrid.step import HashStepper
from nerfkit.train.step import Stepper


def new_stepper(model: Model, backend: Backend, store: PixelStore, settings: Settings) -> Stepper:
    """`model` must have been prepared for `backend`. Call `start` before the first step."""
    if isinstance(model, HashModel):
        return HashStepper(model, backend, store, settings)
    kind = ReplayedStepper if backend.uses_triton and not settings.train.refine_poses else EagerStepper
    return kind(model, backend, store, settings)
