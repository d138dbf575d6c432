// Where the camera is. The user and the tour set a goal, and the view eases towards it.

const EASING = { hand: 0.07, glide: 0.3 }; // seconds in which all but 1/e of the way is covered
const REDUCED_MOTION = matchMedia("(prefers-reduced-motion: reduce)");
const ARRIVED = 3e-4; // radians of the image

class Navigation {
  constructor(scene) {
    this.depth = scene.depth;
    this.mode = scene.orbit ? new Orbit(scene.orbit) : new Walk(scene.walk, scene.depth);
    this.tour = new Tour(scene.tour, scene.depth);
    this.opening = viewFrom(scene.opening);
    this.jumpTo(this.opening);
  }

  // Shows a view at once, and as it is. The limits apply from the user's next move.
  jumpTo(view) {
    this.view = view;
    this.goal = view;
    this.isTouring = false;
    this.isLimited = false;
  }

  // A glide could cross a wall, so a walk starts again at once.
  reset() {
    const from = this.view;
    this.jumpTo(this.opening);
    this.easing = EASING.glide;
    if (this.mode instanceof Orbit) this.view = from;
  }

  // Applies one of the mode's methods, by its name.
  move(action, ...amounts) {
    if (this.isTouring) this.toggleTour();
    this.goal = this.mode.constrain(this.mode[action](this.goal, ...amounts));
    this.easing = action === "tap" ? EASING.glide : EASING.hand;
    this.isLimited = true;
  }

  toggleTour() {
    this.isTouring = !this.isTouring;
    this.isLimited = false;
    this.easing = EASING.glide;
    this.goal = this.view;
    this.tour.joinAt(this.view);
  }

  // Moves on by some seconds, and returns whether there is further to go.
  advance(seconds) {
    if (this.isTouring) this.goal = this.tour.advance(seconds);
    const goal = this.isLimited ? this.mode.clear(this.goal) : this.goal;
    const hasArrived = !this.isTouring && difference(this.view, goal, this.depth) < ARRIVED;
    const share = REDUCED_MOTION.matches ? 1 : 1 - Math.exp(-seconds / this.easing);
    this.view = hasArrived ? goal : between(this.view, goal, share);
    return !hasArrived;
  }
}
