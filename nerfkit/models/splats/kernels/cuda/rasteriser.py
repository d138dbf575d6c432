"""Launching the splat model's Triton kernels. torch sorts between them, and the host waits once for each image."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nerfkit.compute.triton_language import programs
from nerfkit.host.process_group import ProcessGroup

from .. import types as t
from ..optimizer import SparseAdam
from ..rasteriser import Rasteriser
from ..types import GaussianRows, Images, View
from . import blending, projection
from .adam import TritonSparseAdam

_TILE = int(projection.TILE)


class _Saved(NamedTuple):
    numbers: Tensor  # the view's, on the GPU
    projected: Tensor
    entries: Tensor
    starts: Tensor
    planes: Tensor


class TritonRasteriser(Rasteriser):
    def new_optimizer(self, gaussians: GaussianRows, world: ProcessGroup) -> SparseAdam:
        return TritonSparseAdam(gaussians, world)

    def forward(self, gaussians: GaussianRows, view: View) -> tuple[Images, Any]:
        rows = gaussians.rows
        numbers = view.numbers.to(rows.device)
        projected = torch.zeros_like(rows)
        boxes = rows.new_empty(len(rows), 4, dtype=torch.int32)
        size = view.width, view.height
        grid = (programs(len(rows), projection.BLOCK),)
        projection.project[grid](*gaussians, numbers, projected, boxes, len(rows), *size, int(view.has_rest))
        entries, starts = self._binned(boxes, projected[:, int(projection.DEPTH)], view)
        planes = rows.new_empty(int(blending.PLANES), view.height, view.width)
        blending.blend[(len(starts) - 1,)](projected, entries, starts, planes, *size, view.min_transmittance)
        *colour, depth, light, median = planes
        colour = [plane + light * behind for plane, behind in zip(colour, view.background, strict=True)]
        images = Images(torch.dstack(colour), 1 - light, (median if view.median_depth else depth).clone())
        return images, _Saved(numbers, projected, entries, starts, planes)

    def backward(
        self,
        gaussians: GaussianRows,
        view: View,
        saved: Any,
        upstream: Images,
        errors: Tensor,
        into: GaussianRows,
    ) -> None:
        numbers, projected, entries, starts, planes = saved
        given = [*upstream.colour.unbind(dim=2), upstream.inverse_depth]
        for_light = sum(plane * behind for plane, behind in zip(given, view.background, strict=False))
        given.append(for_light - upstream.opacity)
        to_come = (torch.stack(given) * planes[:5]).sum(dim=0)
        given[4:] = to_come, errors
        sums = torch.zeros_like(projected)
        limits = view.width, view.height, view.min_transmittance
        blending.blend_backward[(len(starts) - 1,)](
            projected, entries, starts, torch.stack(given), sums, *limits
        )
        grid = (programs(len(sums), projection.BLOCK),)
        projection.project_backward[grid](
            *gaussians, numbers, projected, sums, *into, len(sums), int(view.has_rest)
        )

    def _binned(self, boxes: Tensor, inverse_depths: Tensor, view: View) -> tuple[Tensor, Tensor]:
        """Return the Gaussians of each tile in turn, from the front to the back, and where each tile's start."""
        across, down = -(-view.width // _TILE), -(-view.height // _TILE)
        order = inverse_depths.argsort(descending=True, stable=True)
        counts = boxes[order, 3].long()
        ends = counts.cumsum(dim=0)
        total, drawn = self._counts(ends, counts)
        self.work.samples += total * _TILE**2 + drawn * t.SAMPLES_PER_GAUSSIAN
        # One entry more, in a tile after the last, keeps the list from being empty.
        places = torch.arange(total + 1, device=boxes.device)
        ranks = torch.searchsorted(ends, places, right=True).clamp_(max=len(ends) - 1)
        owners = order[ranks]
        left, top, width, _ = boxes[owners].unbind(dim=1)
        within = (places - (ends - counts)[ranks]).int()
        width = width.clamp(min=1)
        tiles = (top + within // width) * across + left + within % width
        tiles[-1:] = across * down
        tiles, by_tile = tiles.sort(stable=True)
        every = torch.arange(across * down + 1, dtype=tiles.dtype, device=boxes.device)
        return owners[by_tile].int(), torch.searchsorted(tiles, every, out_int32=True)

    def _counts(self, ends: Tensor, counts: Tensor) -> list[int]:
        """Wait for the counts of the entries, and of the Gaussians that are drawn."""
        return torch.stack([ends[-1], counts.count_nonzero()]).tolist()
