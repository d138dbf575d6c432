// Arithmetic on arrays of three numbers, and on angles in radians.

const TURN = 2 * Math.PI;

const add = (a, b) => a.map((value, axis) => value + b[axis]);
const subtract = (a, b) => a.map((value, axis) => value - b[axis]);
const scaled = (a, factor) => a.map((value) => value * factor);
const norm = (a) => Math.hypot(...a);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const mix = (from, to, share) => from + (to - from) * share;

// Returns the same angle, between minus and plus half a turn.
const wrapped = (angle) => angle - TURN * Math.round(angle / TURN);

// Returns the point of a ball that is nearest to `point`.
function intoBall(point, centre, radius) {
  const offset = subtract(point, centre);
  return norm(offset) <= radius ? point : add(centre, scaled(offset, radius / norm(offset)));
}
