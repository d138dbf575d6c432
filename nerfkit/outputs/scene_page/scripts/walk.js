// Walking through a room, within the balls of empty space that limits.py found. Orbit has the same methods.

const WALK_SPEED = 0.6; // of the scene's typical depth in a second
const TAP_STRIDE = 0.5; // of that depth

class Walk {
  constructor(limits, depth) {
    this.limits = limits;
    this.depth = depth;
    this.balls = limits.balls.map(([x, y, z, radius]) => ({ centre: [x, y, z], radius }));
    this.step = Math.min(...this.balls.map((ball) => ball.radius)) / 2;
  }

  drag(view, right, down) {
    return { ...view, yaw: view.yaw - 1.5 * right, pitch: view.pitch + 1.5 * down };
  }

  pan(view, right, down) {
    return this.moved(view, -right, -down, 0);
  }

  advance(view, amount) {
    return this.moved(view, 0, 0, amount);
  }

  // Takes a stride towards the place that is this far right of the middle of the image, and turns halfway to it.
  tap(view, right) {
    const angle = Math.atan(right);
    const there = this.moved(view, TAP_STRIDE * Math.sin(angle), 0, TAP_STRIDE * Math.cos(angle));
    return { ...there, yaw: view.yaw + angle / 2 };
  }

  // The up and down arrows walk, as they do in games.
  steer(view, { turn, tilt, ahead, sideways, rise, closer }) {
    const turned = { ...view, yaw: view.yaw + 1.2 * turn, pitch: view.pitch + 0.8 * rise };
    return this.moved(turned, WALK_SPEED * sideways, 0, WALK_SPEED * (tilt + ahead + closer));
  }

  constrain(view) {
    return { ...view, pitch: clamp(view.pitch, ...this.limits.pitches) };
  }

  clear(view) {
    return view;
  }

  // Moves on the level, by multiples of the typical depth. Short steps slide along a wall, and cannot cross it.
  moved(view, right, down, forward) {
    const axes = axesOf({ yaw: view.yaw, pitch: 0 });
    const shift = scaled(add(add(scaled(axes.right, right), [0, down, 0]), scaled(axes.forward, forward)), this.depth);
    const steps = Math.ceil(norm(shift) / this.step);
    let pivot = view.pivot;
    for (let step = 0; step < steps; step++) pivot = this.inside(add(pivot, scaled(shift, 1 / steps)));
    return { ...view, pivot };
  }

  inside(point) {
    const gaps = this.balls.map(({ centre, radius }) => norm(subtract(point, centre)) - radius);
    const { centre, radius } = this.balls[gaps.indexOf(Math.min(...gaps))];
    return intoBall(point, centre, radius);
  }
}
