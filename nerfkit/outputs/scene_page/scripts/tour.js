// Plays a list of views: round and round if it is a loop, and otherwise there and back.

const TOUR_SPEED = 0.26; // radians of the image in a second
const MIN_TOUR_SECONDS = 10; // for a short path, as in front of a forward-facing capture

class Tour {
  constructor({ views, isLoop }, depth) {
    const there = views.map(viewFrom);
    this.views = isLoop ? [...there, there[0]] : [...there, ...there.slice(0, -1).reverse()];
    this.depth = depth;
    const steps = this.views.slice(1).map((view, index) => difference(view, this.views[index], depth));
    const length = steps.reduce((sum, step) => sum + step);
    this.viewsPerSecond = steps.length / Math.max(length / TOUR_SPEED, MIN_TOUR_SECONDS);
    this.place = 0;
  }

  // Goes to the part of the tour that is most like `view`.
  joinAt(view) {
    const gaps = this.views.map((own) => difference(own, view, this.depth));
    this.place = gaps.indexOf(Math.min(...gaps));
  }

  // Moves on by some seconds, and returns the view there.
  advance(seconds) {
    this.place = (this.place + seconds * this.viewsPerSecond) % (this.views.length - 1);
    const index = Math.floor(this.place);
    return between(this.views[index], this.views[index + 1], this.place - index);
  }
}
