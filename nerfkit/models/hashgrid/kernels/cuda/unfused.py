"""The functions of `network` through cuBLAS, for GPUs before Ampere, on which Triton does not use the tensor cores."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..types import GEOMETRY, matrices
from .encoding import PackedSamples

_PADDING = 4  # brings the last layer's outputs to the 8 that tensor cores need


def forward(weights: Tensor, features: Tensor, samples: PackedSamples) -> Tensor:
    layers, inputs = _activations(weights, features, samples)
    logits = inputs[1].float() @ matrices(weights)[1][:, 0]
    return torch.column_stack([(inputs[3] @ layers[3])[:, :3].float().sigmoid(), logits])


def backward(
    weights: Tensor, features: Tensor, samples: PackedSamples, upstream: Tensor, out: Tensor
) -> Tensor:
    layers, inputs = _activations(weights, features, samples)
    upstream = _real(upstream, samples.total).to(features.dtype)
    grad = F.pad(upstream[:, :3], (0, 1 + _PADDING))
    sums = matrices(out.view(-1))
    for index in reversed(range(4)):
        sums[index] += (inputs[index].T @ grad)[:, : sums[index].shape[1]]
        grad = grad @ (layers[index][:GEOMETRY] if index == 2 else layers[index]).T
        if index == 2:
            grad[:, 0] += upstream[:, 3]
        elif index:
            grad = torch.ops.aten.threshold_backward(grad, inputs[index], 0)
    return grad.float()


def _activations(weights: Tensor, features: Tensor, samples: PackedSamples) -> tuple[list[Tensor], ...]:
    """Return each layer's matrix and its input."""
    points, views, total = samples
    layers = matrices(weights.to(features.dtype))
    layers[3] = F.pad(layers[3], (0, _PADDING))
    features = _real(features, total)
    hidden = (features @ layers[0]).relu_()
    joined = torch.cat([hidden @ layers[1], views.to(features.dtype)[points[:, 3].long()]], dim=1)
    return layers, [features, hidden, joined, (joined @ layers[2]).relu_()]


def _real(rows: Tensor, total: Tensor) -> Tensor:
    """Return `rows` with zeros beyond the total, where they were never written."""
    return torch.where(torch.arange(len(rows), device=rows.device)[:, None] < total, rows, 0)
