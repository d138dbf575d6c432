"""Rounding Gaussians more coarsely than SPZ does, where that shows least. gzip then has less to store.

With these steps, the geometry's error is well below that of the harmonics, which get the bytes that it saves.
"""

import math
from dataclasses import replace

import numpy as np

from nerfkit.data.scene import spaced_indices, subsample
from nerfkit.outputs.splat_files.splats import SH_DC, Splats, harmonics

_POSITION_STEP = 0.15  # pixels of the nearest photo, at most
_ROTATION_STEP = 16 / (511 * math.sqrt(2))  # 16 of SPZ's steps, for a quaternion's three smaller components
_OPACITY_STEP = 5 / 255
_CAMERAS, _POINTS = 48, 200  # that are sampled
_ANY_DIRECTION = 0.06  # the weight of the error from all sides, beside that in the photos' directions


def with_rounded_geometry(splats: Splats) -> Splats:
    quaternions = splats.unit_quaternions
    is_largest = np.arange(4) == np.abs(quaternions).argmax(axis=1)[:, None]
    smaller = np.where(is_largest, 0, _rounded(quaternions, _ROTATION_STEP))
    largest = np.sqrt(1 - np.square(smaller).sum(axis=1, keepdims=True))
    opacities = _rounded(splats.opacities, _OPACITY_STEP).clip(1e-6, 1 - 1e-6)
    means = splats.means
    if splats.cameras:
        pixels = np.full(len(splats), np.inf)
        for camera in subsample(splats.cameras, _CAMERAS):
            offsets = means - camera.position.astype(means.dtype)
            pixels = np.minimum(pixels, np.sqrt(np.einsum("ni,ni->n", offsets, offsets)) / camera.fy)
        means = _rounded(means, 2 ** np.floor(np.log2(_POSITION_STEP * pixels + 1e-12))[:, None])
    return replace(
        splats,
        means=means,
        quaternions=np.where(is_largest, np.copysign(largest, quaternions), smaller),
        opacity_logits=np.log(opacities / (1 - opacities)),
    )


def with_rounded_harmonics(splats: Splats, step: float) -> Splats:
    """Round the higher harmonics to multiples of `step`, from the last to the first.

    Photos see a scene from only some directions, in which the harmonics are not orthogonal. So each one's error is
    partly cancelled by those that are rounded after it (Babai's nearest plane, as in GPTQ).
    """
    if not splats.cameras:
        return replace(splats, sh_rest=_stored(splats.sh_rest, step))
    wanted = np.concatenate([splats.sh_dc[None], splats.sh_rest.transpose(1, 0, 2)])  # [1 + K, N, 3]
    count = len(wanted)
    lower = np.linalg.cholesky(_gram_matrix(splats)[:count, :count] + _ANY_DIRECTION * np.eye(count))
    shares = (lower / lower.diagonal()).astype(np.float32)
    errors = np.zeros(wanted.shape, np.float32)
    for index in reversed(range(count)):
        best = wanted[index] - np.tensordot(shares[index + 1 :, index], errors[index + 1 :], 1)
        errors[index] = (_stored(best, step) if index else best) - wanted[index]
    result = wanted + errors
    return replace(splats, sh_dc=result[0], sh_rest=result[1:].transpose(1, 0, 2))


def _gram_matrix(splats: Splats) -> np.ndarray:
    """Return the 16 harmonics' mean products in the photos' directions. Over a whole sphere that is the identity."""
    points = splats.means[spaced_indices(len(splats), _POINTS)]
    offsets = np.vstack([points - camera.position for camera in subsample(splats.cameras, _CAMERAS)])
    directions = offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-30)
    basis = np.column_stack([np.full(len(directions), SH_DC), harmonics(directions)])
    return 4 * math.pi * basis.T @ basis / len(basis)


def _stored(values: np.ndarray, step: float) -> np.ndarray:
    """Return what a harmonic's byte holds of a multiple of `step`."""
    return _rounded(_rounded(values, step), 1 / 128).clip(-1, 127 / 128)


def _rounded(values: np.ndarray, step: float | np.ndarray) -> np.ndarray:
    return step * np.rint(values / step)
