"""The parts of a subject that are seldom mid-frame, and so are known by their shape: limbs, legs and plinths."""

import numpy as np

from nerfkit.outputs.surface.mesh import Mesh
from nerfkit.outputs.surface.planes import STEEP

_LEVEL = 0.85  # the least that the ground's normal points up
_OVERHANG_VOXELS = 3.0  # how far a plinth's side may stand out from the subject
_TOUCH_VOXELS = 4.0  # the widest gap in the mesh between the subject and a part of it
_MAX_FLATNESS = 0.8  # the length of a limb's mean normal. That of a piece of wall is 1.
_WITHIN = 0.9  # the share of a support that is under the subject


def plinth_sides(
    points: np.ndarray,
    normals: np.ndarray,
    chosen: np.ndarray,
    on_plane: np.ndarray,
    up: np.ndarray,
    voxel: float,
) -> np.ndarray:
    """Return the [V] steep vertices between the subject and the ground. The cut may take only a plinth's top."""
    is_under = _is_under(points, chosen, up, _OVERHANG_VOXELS * voxel)
    slopes = normals @ up
    heights = points @ up
    if not (is_ground := is_under & on_plane & (slopes > _LEVEL)).any():
        return is_ground
    return is_under & ~on_plane & (np.abs(slopes) < STEEP) & (heights > np.median(heights[is_ground]))


def limbs_and_supports(
    mesh: Mesh, normals: np.ndarray, chosen: np.ndarray, on_plane: np.ndarray, up: np.ndarray, voxel: float
) -> np.ndarray:
    """Return the [V] vertices that belong with the `chosen` ones.

    Without the planes, the rest of the mesh falls into pieces. A limb, such as a head or a tail, is a rounded piece
    that touches only the subject. A support, such as a table's leg, is one that stands under it.
    """
    from scipy.spatial import KDTree

    rest = ~chosen & ~on_plane
    pieces = mesh.components(rest)
    sizes = np.bincount(pieces)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(pieces, values) / sizes

    points = mesh.vertices
    reach = _TOUCH_VOXELS * voxel
    touches = mean(KDTree(points[chosen]).query(points, distance_upper_bound=reach)[0] < reach) > 0
    stands = mean(mesh.adjacency() @ (on_plane & ~chosen)) > 0
    is_rounded = np.linalg.norm([mean(each) for each in normals.T], axis=0) < _MAX_FLATNESS
    heights = points @ up
    is_under = mean(_is_under(points, chosen, up, voxel)) > _WITHIN
    is_limb = touches & ~stands & is_rounded & (sizes < chosen.sum())
    is_support = is_under & is_rounded & (mean(heights < heights[chosen].min() - reach) > 0)
    return rest & (is_limb | is_support)[pieces]


def _is_under(points: np.ndarray, chosen: np.ndarray, up: np.ndarray, margin: float) -> np.ndarray:
    """Tell which of [N, 3] points are lower than the nearest `chosen` one in plan, and within `margin` of it."""
    from scipy.spatial import KDTree

    heights = points @ up
    plan = points - heights[:, None] * up
    nearest = KDTree(plan[chosen]).query(plan, distance_upper_bound=margin)[1]
    return heights < np.append(heights[chosen], -np.inf)[nearest]
