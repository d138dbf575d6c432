// Plays a list of views: round and round if it is a loop, and otherwise there and back.

const TOUR_SPEED = 0.26; // radians of the image in a second

class Tour {
  constructor({ views, isLoop }, depth) {
    const there = views.map(viewFrom);
    this.views = isLoop ? [...there, there[0]] : [...there, ...there.slice(0, -1).reverse()];
    this.depth = depth;
    const length = this.views.slice(1).reduce((sum, view, index) => sum + difference(view, this.views[index], depth), 0);
    // A short path, as in front of a forward-facing capture, is not hurried.
    this.viewsPerSecond = (this.views.length - 1) / Math.max(length / TOUR_SPEED, 10);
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
