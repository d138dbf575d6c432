"""The hash model: a field, the grid that says where it has density, and the spacing of its samples."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nerfkit.cameras.rays import Rays
from nerfkit.config.settings import ComputeSettings, Settings
from nerfkit.data.extent import Subject
from nerfkit.errors import RunError
from nerfkit.fields.hashgrid import HashField
from nerfkit.host.team import Team
from nerfkit.kernels import Backend, Marching, Sight, Tracer, choose_hash_backend, depths_at, steady_shots
from nerfkit.render.look import Look
from nerfkit.render.occupancy import Occupancy

# The least light, the least weight, and the share of the spacing. Training gains more from many rays than
# from exact ones. A picture has no second chance at a pixel.
_TRAINING, _RENDERING = (0.02, 0.07, 1.0), (0.01, 0.02, 0.75)


class HashModel(nn.Module):
    spacing: Tensor  # between samples along a ray
    fog: Tensor  # the density where the field's logit is 0
    contraction: Tensor  # its centre and its radius, or zeros in a bounded scene

    def __init__(self, settings: Settings) -> None:
        """Empty space, until training lays the field out or a checkpoint fills it."""
        super().__init__()
        sampling = settings.sampling
        assert sampling.near is not None and sampling.far is not None
        self.near, self.far = sampling.near, sampling.far
        self.background = float(settings.data.white_bkgd)
        self.field = HashField()
        self.occupancy: Occupancy | None = None
        self.register_buffer("spacing", torch.tensor(1.0))
        self.register_buffer("fog", torch.tensor(1.0))
        self.register_buffer("contraction", torch.zeros(4))
        self.subject = Subject()  # of the scene that it is about to be trained on
        self._rendering: tuple[tuple[object, ...], Tracer, Tensor, Marching] | None = None

    def prepare(self, compute: ComputeSettings, training: bool = False, team: Team | None = None) -> Backend:
        """Choose a backend, move to its device, and have its kernels ready."""
        backend = choose_hash_backend(compute, training, team)
        self.to(backend.device)
        self.occupancy = self.occupancy and self.occupancy.to(backend.device)
        return backend

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if not all(0 < float(state[prefix + name]) < math.inf for name in ("spacing", "fog")):
            raise ValueError("its spacing and its fog must be above 0")
        super()._load_from_state_dict(state, prefix, *rest)

    def marching(self, training: bool) -> Marching:
        assert self.occupancy is not None
        (x, y, z), (a, b, c, radius) = self.occupancy.low.tolist(), self.contraction.tolist()
        light, weight, share = _TRAINING if training else _RENDERING
        spacing, near, far = float(self.spacing) * share, float(self.near), float(self.far)
        fog = float(self.fog) * spacing
        return Marching(
            (x, y, z), self.occupancy.side, near, far, spacing, fog, light, weight, (a, b, c), radius
        )

    def see(self, rays: Rays, backend: Backend, look: Look) -> Sight:
        """It is differentiable in the field and in the rays."""
        look.between()
        wanted = torch.is_grad_enabled() and any(part.requires_grad for part in (*rays, *self.parameters()))
        # A tracer packs the grid once, so it is kept for as long as nothing that it was made from is replaced.
        made_from = backend, self.field.table, self.occupancy, self.spacing, look.exact, wanted
        if self._rendering is None or any(
            old is not new for old, new in zip(self._rendering[0], made_from, strict=True)
        ):
            if self.occupancy is None or not self.occupancy.cells.any():
                raise RunError(
                    "the model's occupancy grid is empty, so it has nothing to show. Training refills it"
                )
            marching, tracer = self.marching(training=False), backend.tracer(self.field.net(), wanted)
            marching = marching._replace(least_light=1e-4, least_weight=1e-6) if look.exact else marching
            tracer.enter(self.occupancy.cells, marching)
            self._rendering = made_from, tracer, self.occupancy.cells, marching
        _, tracer, cells, marching = self._rendering
        seen = tracer.render(rays, self.background, backend.work)
        depth = torch.zeros_like(seen[:, 4])
        if look.depth:
            hit = (seen[:, 3] > 0).nonzero()[:, 0]
            depth[hit] = depths_at(steady_shots(rays.take(hit), 0.0), cells, marching, seen[hit, 4])
        return Sight(seen[:, :3], seen[:, 3], depth)
