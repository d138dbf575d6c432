// A view is a level camera that looks at its `pivot` from a `distance`, which is 0 for one that walks.
// In the scene, y points down. `yaw` turns right from the z axis, `pitch` looks up, and `zoom` scales the focal length.

// Returns the camera's right, down and forward directions.
function axesOf({ yaw, pitch }) {
  const [x, z] = [Math.sin(yaw), Math.cos(yaw)];
  const [rise, level] = [Math.sin(pitch), Math.cos(pitch)];
  return { right: [z, 0, -x], down: [x * rise, level, z * rise], forward: [x * level, -rise, z * level] };
}

function eyeOf(view) {
  return subtract(view.pivot, scaled(axesOf(view).forward, view.distance));
}

// Returns the view that is `share` of the way from one to another. It turns the short way.
function between(from, to, share) {
  return {
    pivot: from.pivot.map((value, axis) => mix(value, to.pivot[axis], share)),
    yaw: from.yaw + wrapped(to.yaw - from.yaw) * share,
    pitch: mix(from.pitch, to.pitch, share),
    distance: mix(from.distance, to.distance, share),
    zoom: mix(from.zoom, to.zoom, share),
  };
}

// Returns about how many radians the image moves between two views of things that are `depth` away.
function difference(a, b, depth) {
  const travel = norm(subtract(a.pivot, b.pivot)) + Math.abs(a.distance - b.distance);
  return Math.hypot(travel / depth, wrapped(a.yaw - b.yaw), a.pitch - b.pitch, a.zoom - b.zoom);
}

// Returns the focal length for a canvas of this size. `Framing` in views.py has the same rule, and so has page.css.
function focalLength({ core, widest, tallest }, width, height) {
  return Math.max(Math.min(width, height) / core, width / widest, height / tallest) / 2;
}

const viewFrom = ([x, y, z, yaw, pitch, distance, zoom]) => ({ pivot: [x, y, z], yaw, pitch, distance, zoom });

// A link names a view by those seven numbers.
function fragmentOf({ pivot, yaw, pitch, distance, zoom }) {
  return `#view=${[...pivot, wrapped(yaw), pitch, distance, zoom].map((value) => +value.toFixed(4))}`;
}

// Returns the view that a link names, or null.
function linkedView(fragment) {
  const numbers = fragment.match(/^#view=(.*)/)?.[1].split(",").map(Number);
  const isView = numbers?.length === 7 && numbers.every((value) => Math.abs(value) < 1e6) && numbers[6] > 0;
  return isView ? viewFrom(numbers) : null;
}
