"""A set of 3D Gaussians, as a module."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from nerfkit.errors import InputError

from .kernels.packing import blank, parameter_views
from .kernels.types import GaussianRows


class Gaussians(nn.Module):
    """N Gaussians, with the parameters of Kerbl et al. These are views of packed rows, which the kernels read.

    Attributes:
        means: [N, 3].
        log_scales: [N, 3] natural logarithms of the standard deviations along each one's own axes.
        quaternions: [N, 4] as w, x, y, z, of any length.
        opacity_logits: [N].
        sh_dc: [N, 3] the harmonic of degree 0. With no others, the colour is 0.5 + 0.28209479 `sh_dc`.
        sh_rest: [N, K, 3] the higher harmonics, of which degrees 1, 2 and 3 have K = 3, 8 and 15.
    """

    means: nn.Parameter
    log_scales: nn.Parameter
    quaternions: nn.Parameter
    opacity_logits: nn.Parameter
    sh_dc: nn.Parameter
    sh_rest: nn.Parameter

    def __init__(self, degree: int) -> None:
        super().__init__()
        self._harmonics = (degree + 1) ** 2 - 1
        self._packed: GaussianRows | None = None
        for name, view in parameter_views(blank(0, torch.device("cpu")), 0, self._harmonics).items():
            setattr(self, name, nn.Parameter(view))

    def forward(self, *inputs: Any, **named: Any) -> NoReturn:
        raise InputError("Gaussians have no density to query. Use their parameters, or `render(camera)`")

    def __len__(self) -> int:
        return len(self.means)

    @property
    def has_rest(self) -> bool:
        return self._harmonics > 0

    def tensors(self) -> list[Tensor]:
        """Return the parameters, in the order of `parameter_views`."""
        return [self.means, self.log_scales, self.quaternions, self.opacity_logits, self.sh_dc, self.sh_rest]

    def views_of(self, packed: GaussianRows) -> dict[str, Tensor]:
        """Return the parts of these Gaussians' packed rows, or of their gradient, by the parameters' names."""
        return parameter_views(packed, len(self), self._harmonics)

    def packed(self) -> GaussianRows:
        """Return the rows. They are packed again if a parameter has been replaced or moved."""
        if self._packed is None or not self._is_view_of(self._packed):
            packed = blank(len(self), self.means.device)
            for name, view in self.views_of(packed).items():
                if (given := getattr(self, name)).shape != view.shape:
                    raise InputError(f"{name} must be {list(view.shape)}, and is {list(given.shape)}")
                view.copy_(given.detach())
            self.adopt(packed, len(self))
        assert self._packed is not None
        return self._packed

    def adopt(self, packed: GaussianRows, count: int) -> None:
        """Become the first `count` of these Gaussians. The parameters stay the same objects."""
        self._packed = packed
        self._count = count
        for name, view in parameter_views(packed, count, self._harmonics).items():
            parameter = getattr(self, name)
            if parameter.shape != view.shape:
                parameter.grad = None
            parameter.data = view

    def _is_view_of(self, packed: GaussianRows) -> bool:
        def place(tensor: Tensor) -> tuple[Any, ...]:
            return tensor.data_ptr(), tensor.shape, tensor.stride()

        views = parameter_views(packed, self._count, self._harmonics)
        return all(place(getattr(self, name)) == place(view) for name, view in views.items())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take on the count of Gaussians that is being loaded."""
        count = state.get(f"{prefix}means", self.means).numel() // 3
        if count != len(self):
            self.adopt(blank(count, self.means.device), count)
        super()._load_from_state_dict(state, prefix, *rest)

    def __getstate__(self) -> dict[str, Any]:
        """A copy packs its own parameters."""
        return super().__getstate__() | {"_packed": None}
