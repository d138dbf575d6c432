// Going round a subject, within the angles and distances that limits.py found. Walk has the same methods.

class Orbit {
  constructor(limits) {
    this.limits = limits;
  }

  // A drag is in radians of the image, and moves the scene with the pointer.
  drag(view, right, down, field) {
    const gain = Math.PI / field; // so that a drag across the frame is half a turn
    return { ...view, yaw: view.yaw + gain * right, pitch: view.pitch - gain * down };
  }

  pan(view, right, down) {
    const axes = axesOf(view);
    const shift = add(scaled(axes.right, right), scaled(axes.down, down));
    return { ...view, pivot: subtract(view.pivot, scaled(shift, view.distance)) };
  }

  // Comes nearer by a factor of e for each unit of `amount`.
  advance(view, amount) {
    const [near, far] = this.distances(view.yaw, view.pitch);
    return { ...view, distance: clamp(clamp(view.distance, near, far) * Math.exp(-amount), near, far) };
  }

  tap(view) {
    return view;
  }

  // Each of these is the seconds for which a key was held, with its sign.
  steer(view, { turn, tilt, ahead, sideways, rise, closer }) {
    const turned = { ...view, yaw: view.yaw - 1.2 * (turn + sideways), pitch: view.pitch - 0.8 * (tilt + rise) };
    return ahead + closer ? this.advance(turned, ahead + closer) : turned;
  }

  // Returns the nearest view that the user may ask for.
  constrain(view) {
    const { centre, panRadius, yaws } = this.limits;
    const middle = (yaws[0] + yaws[1]) / 2;
    const yaw = clamp(middle + wrapped(view.yaw - middle), ...yaws);
    const pitch = clamp(view.pitch, ...this.pitches(yaw));
    // Near the farthest distance there is no room to pan, so moving back also brings the subject to the middle.
    const [near, far] = this.distances(yaw, pitch);
    const room = mix(0.25, 1, clamp((far - view.distance) / (far - near), 0, 1));
    return { ...view, yaw, pitch, pivot: intoBall(view.pivot, centre, room * panRadius) };
  }

  // Returns the view to draw. The camera comes forward to pass a wall, and then goes back to where it was asked to be.
  clear(view) {
    return { ...view, distance: clamp(view.distance, ...this.distances(view.yaw, view.pitch)) };
  }

  pitches(yaw) {
    return this.atYaw(yaw, (column) => column.pitches);
  }

  distances(yaw, pitch) {
    return this.atYaw(yaw, ({ pitches: [low, high], distances }) => {
      return interpolated(distances, (pitch - low) / (high - low));
    });
  }

  // The table has columns at even steps over the yaws. `read` takes a pair of numbers from one.
  atYaw(yaw, read) {
    const { yaws, columns } = this.limits;
    const share = 0.5 + wrapped(yaw - (yaws[0] + yaws[1]) / 2) / (yaws[1] - yaws[0]);
    return interpolated(columns.map(read), share);
  }
}

// Returns the pair that lies `share` of the way along a list of pairs.
function interpolated(pairs, share) {
  const place = clamp(share, 0, 1) * (pairs.length - 1);
  const [before, after] = [pairs[Math.floor(place)], pairs[Math.ceil(place)]];
  return before.map((value, index) => mix(value, after[index], place % 1));
}
