"""The contents of the built-in scenes. Up is +z, and each object lies within 1.4 of the origin."""

import itertools
import math

from nerfkit.data.builtin.shapes import (
    CHECKS,
    PLANKS,
    STRIPES,
    WAVES,
    Material,
    Primitive,
    ball,
    box,
    disc,
    ellipsoid,
    rod,
    triangle,
)

_HULL = Material((0.45, 0.24, 0.11), 0.35, PLANKS, (0.2, 0.1, 0.05), (3, 0, 17))
_DECK = Material((0.82, 0.65, 0.42), 0.1, PLANKS, (0.45, 0.3, 0.17), (3, 16, 0))
_CABIN = Material((0.12, 0.25, 0.5), 0.3, STRIPES, (0.9, 0.72, 0.25), (0, 0, 11))
_SPAR = Material((0.36, 0.2, 0.1), 0.2)
_ROPE = Material((0.16, 0.13, 0.1))
_BRASS = Material((0.9, 0.66, 0.2), 0.9)
_IRON = Material((0.1, 0.1, 0.12), 0.7)
_CANVAS = Material((0.93, 0.87, 0.72), 0.0, STRIPES, (0.78, 0.16, 0.13), (0, 6.5, 0))
_JIB = Material((0.92, 0.8, 0.55), 0.0, PLANKS, (0.7, 0.55, 0.33), (0, 0, 9))
_FLAG = Material((0.1, 0.3, 0.7), 0.0, CHECKS, (0.95, 0.8, 0.2), (9, 0, 9))
_SEA = Material((0.04, 0.27, 0.45), 0.7, WAVES, (0.25, 0.6, 0.7), (2.2, 3.4, 0))

_LENGTH, _BEAM = 0.9, 0.29  # the hull's semi-axes
_DECK_Z, _SEA_Z = -0.46, -0.66
FLOOR_Z = -1.8
_WALL = 6.0  # the walls' distance from the origin


def tiny() -> list[Primitive]:
    """Return three plain solids, with no symmetry that could hide a wrong camera."""
    return [
        ball((0.35, -0.3, 0.15), 0.55, Material((0.85, 0.2, 0.15), 0.2)),
        box((-0.4, 0.35, -0.2), (0.4, 0.4, 0.4), Material((0.15, 0.35, 0.85))),
        ball((-0.25, 0.3, 0.55), 0.33, Material((0.2, 0.75, 0.25), 0.2)),
    ]


def room() -> list[Primitive]:
    """Return the tiny solids on a table, on a plain floor, between patterned walls that hide the sky."""
    cloth = Material((0.5, 0.2, 0.55), 0.0, CHECKS, (0.85, 0.8, 0.7), (2, 2, 0))
    shapes = [*tiny(), box((0, 0, -0.65), (1.1, 1.1, 0.05), cloth)]
    shapes += [rod((x, y, FLOOR_Z), (x, y, -0.65), 0.07, _SPAR) for x in (-0.9, 0.9) for y in (-0.9, 0.9)]
    shapes.append(box((0, 0, FLOOR_Z - 0.1), (_WALL, _WALL, 0.1), Material((0.55, 0.5, 0.42))))
    for side in (-_WALL, _WALL):
        paper = Material((0.8, 0.85, 0.7), 0.0, CHECKS, (0.3, 0.45 + side / 40, 0.5), (0.43, 0.43, 0))
        shapes += [box((side, 0, 2), (0.1, _WALL, 4), paper), box((0, side, 2), (_WALL, 0.1, 4), paper)]
    return shapes


def ship() -> list[Primitive]:
    """Return a three-masted ship on a patch of sea, heading along +x."""
    shapes = [
        ellipsoid((0, 0, _SEA_Z), (1.15, 0.72, 0.1), _SEA, high=(1, 1, 0)),
        disc((0, 0, _SEA_Z), 1.15, 0.72, _SEA),
        ellipsoid((0, 0, _DECK_Z), (_LENGTH, _BEAM, 0.29), _HULL, high=(1, 1, 0.17)),
        disc((0, 0, _DECK_Z), _LENGTH, _BEAM, _DECK),
        box((-0.6, 0, _DECK_Z + 0.08), (0.16, 0.14, 0.08), _CABIN),
        box((-0.6, 0, _DECK_Z + 0.17), (0.19, 0.165, 0.012), _DECK),
        rod((-0.8, 0, _DECK_Z), (-0.88, 0, -0.17), 0.008, _IRON),
        ball((-0.88, 0, -0.14), 0.045, _BRASS),
        rod((0.7, 0, _DECK_Z), (1.27, 0, -0.24), 0.016, _SPAR),
        triangle((1.2, 0, -0.23), (0.52, 0, 0.52), (0.72, 0.09, -0.25), _JIB),
    ]
    masts = [(0.46, 0.68), (-0.03, 0.98), (-0.5, 0.55)]  # position and height
    for x, top in masts:
        shapes += _mast(x, top)
    tips = [(1.27, 0, -0.24), *((x, 0, top - 0.05) for x, top in masts), (-0.86, 0, _DECK_Z + 0.05)]
    shapes += [rod(start, end, 0.005, _ROPE) for start, end in itertools.pairwise(tips)]
    for x, side in itertools.product((-0.33, -0.11, 0.11, 0.33), (-1, 1)):
        y = side * _half_beam(x)
        shapes.append(rod((x, 0.8 * y, -0.51), (x, y + side * 0.05, -0.5), 0.019, _IRON))
        shapes.append(ball((x, y + side * 0.05, -0.5), 0.023, _BRASS))
    return shapes


def _mast(x: float, top: float) -> list[Primitive]:
    shapes = [
        rod((x, 0, _DECK_Z), (x, 0, top), 0.017, _SPAR),
        ball((x, 0, top), 0.027, _BRASS),
        triangle((x, 0, top - 0.03), (x, 0, top - 0.16), (x - 0.3, 0.04, top - 0.08), _FLAG),
    ]
    foot = -0.22
    span = top + 0.02
    for share, half_width in ((0.56, 0.3 + 0.1 * top), (0.4, 0.2 + 0.08 * top)):
        head = foot + share * span
        # A sail is the front of an ellipsoid, cut square, so that it bellies forward.
        radii = (0.2, half_width / 0.62, (head - foot - 0.03) / 2 / 0.62)
        centre = (x - 0.07, 0, (foot + head) / 2)
        shapes.append(ellipsoid(centre, radii, _CANVAS, low=(0, -0.62, -0.62), high=(1, 0.62, 0.62)))
        yard = [(x + 0.03, side * (half_width + 0.04), head - 0.01) for side in (-1, 1)]
        shapes.append(rod(yard[0], yard[1], 0.011, _SPAR))
        foot = head
    for back, side in itertools.product((0.1, 0.2), (-1, 1)):
        anchor = (x - back, side * _half_beam(x - back), _DECK_Z + 0.04)
        shapes.append(rod(anchor, (x, 0, top - 0.2), 0.004, _ROPE))
    return shapes


def _half_beam(x: float) -> float:
    return _BEAM * math.sqrt(1 - (x / _LENGTH) ** 2)
