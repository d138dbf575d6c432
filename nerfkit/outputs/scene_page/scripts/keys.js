// The keys, and the buttons that act as keys. They steer for as long as they are held.

// By `code`, so that W, A, S and D are in the same places on every layout.
const STEERING = {
  ArrowRight: ["turn", 1],
  ArrowLeft: ["turn", -1],
  ArrowUp: ["tilt", 1],
  ArrowDown: ["tilt", -1],
  KeyW: ["ahead", 1],
  KeyS: ["ahead", -1],
  KeyD: ["sideways", 1],
  KeyA: ["sideways", -1],
  KeyE: ["rise", 1],
  KeyQ: ["rise", -1],
  "+": ["closer", 1],
  "=": ["closer", 1],
  "-": ["closer", -1],
};
const PRESS_SECONDS = 0.1; // a press counts for this long at once, or one between two frames would do nothing

class Keys {
  // `player` has move(action, ...amounts), toggleTour() and reset().
  constructor(stage, player) {
    this.player = player;
    this.held = new Map(); // from a key's code, or a button, to its name in STEERING
    // With more of the page below, the arrow keys scroll it until the scene has the focus.
    const target = stage.classList.contains("has-more") ? stage : window;
    target.addEventListener("keydown", (event) => this.onKeyDown(event));
    addEventListener("keyup", (event) => this.held.delete(event.code));
    addEventListener("blur", () => this.releaseKeys());
    for (const button of stage.querySelectorAll("[data-key]")) {
      button.addEventListener("pointerdown", () => this.press(button, button.dataset.key));
      for (const type of ["pointerup", "pointerleave", "pointercancel"]) {
        button.addEventListener(type, () => this.held.delete(button));
      }
      button.addEventListener("contextmenu", (event) => event.preventDefault());
      button.addEventListener("click", (event) => {
        const isByKeyboard = event.detail === 0;
        if (isByKeyboard) this.steer([button.dataset.key], 2 * PRESS_SECONDS);
      });
    }
  }

  onKeyDown(event) {
    // The browser's shortcuts stay its own. A key that is let go under Command sends no `keyup`.
    if (event.ctrlKey || event.metaKey || event.altKey) return this.releaseKeys();
    const name = [event.key, event.code].find((each) => each in STEERING);
    const isTour = event.code === "KeyT" || (event.code === "Space" && !event.target.matches("button"));
    const isReset = event.code === "KeyR";
    if (!name && !isTour && !isReset) return;
    event.preventDefault();
    if (event.repeat) return;
    if (name) this.press(event.code, name);
    if (isTour) this.player.toggleTour();
    if (isReset) this.player.reset();
  }

  releaseKeys() {
    for (const source of this.held.keys()) {
      if (typeof source === "string") this.held.delete(source);
    }
  }

  press(source, name) {
    this.held.set(source, name);
    this.steer([name], PRESS_SECONDS);
  }

  // Steers by what has been held for the last seconds, and returns whether anything is.
  advance(seconds) {
    if (this.held.size) this.steer(this.held.values(), seconds);
    return this.held.size > 0;
  }

  steer(names, seconds) {
    const amounts = { turn: 0, tilt: 0, ahead: 0, sideways: 0, rise: 0, closer: 0 };
    for (const name of names) {
      const [control, sign] = STEERING[name];
      amounts[control] += sign * seconds;
    }
    this.player.move("steer", amounts);
  }
}
