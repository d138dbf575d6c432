// Joins the parts: it loads the scene, draws a frame when something has changed, and outlives a lost context.
// The stage's `data-state` is "loading", "moving", "resting", "lost" or "failed", and page.css shows what suits it.

const MAX_STEP = 0.25; // seconds that one frame may move the camera on by
const HINT_SECONDS = { controls: 7, wheel: 1.5 };

class Player {
  constructor(stage, scene, spz) {
    Object.assign(this, { stage, scene, spz });
    this.canvas = stage.querySelector("canvas");
    this.navigation = new Navigation(scene);
    this.keys = new Keys(stage, this);
    this.isScheduled = false;
    this.isStale = true; // whether the canvas lacks the latest view, order or size
    this.movedAt = null; // the time of the last frame, if the camera was moving then
    listenToPointers(this.canvas, this);
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
    // A tour that has been scrolled out of sight would drain a battery for nothing.
    new IntersectionObserver((entries) => {
      if (!entries.at(-1).isIntersecting && this.navigation.isTouring) this.toggleTour();
    }).observe(this.canvas);
  }

  start() {
    const options = { alpha: false, antialias: false, depth: false, powerPreference: "high-performance" };
    this.gl = this.canvas.getContext("webgl2", options);
    if (!this.gl) return this.onError("this browser has no WebGL 2");
    this.canvas.addEventListener("webglcontextlost", (event) => {
      event.preventDefault(); // which asks the browser to restore it
      this.unload("lost", "Waiting for the graphics card…");
    });
    this.canvas.addEventListener("webglcontextrestored", () => this.load());
    this.load();
  }

  // The file is unpacked again after a lost context, so no copy of the textures has to be kept.
  load() {
    this.setState("loading", "Loading the scene…");
    this.guarded(() => (this.sorter = new Sorter(this.spz, this)));
  }

  unload(state, message) {
    this.sorter?.stop();
    this.renderer = null;
    this.setState(state, message);
  }

  onGaussians(gaussians) {
    this.resolution = new Resolution(this.gl);
    this.guarded(() => (this.renderer = new Renderer(this.gl, gaussians, this.scene)));
    this.redraw();
  }

  onOrder(order) {
    this.renderer?.setOrder(order);
    this.redraw();
  }

  onError(cause) {
    this.unload("failed", `This is a still picture. The scene cannot move here: ${cause}.`);
  }

  // Any call can fail between the loss of the context and the event that tells of it.
  guarded(action) {
    try {
      action();
    } catch (error) {
      if (!this.gl.isContextLost()) this.onError(error.message);
    }
  }

  redraw() {
    this.isStale = true;
    if (this.stage.dataset.state === "resting") this.setState("moving");
    this.schedule();
  }

  schedule() {
    if (this.isScheduled) return;
    this.isScheduled = true;
    requestAnimationFrame((time) => {
      this.isScheduled = false;
      const isShown = this.canvas.clientWidth > 0 && this.canvas.clientHeight > 0;
      if (this.renderer && isShown) this.guarded(() => this.frame(time / 1000));
    });
  }

  frame(time) {
    const { navigation, renderer, resolution } = this;
    // More frames in the GPU's queue would only make the view lag behind the hand.
    if (renderer.backlog() > (this.isStale ? 1 : 0)) return this.schedule();
    if (!this.isStale) return this.rest();

    const seconds = this.movedAt === null ? 1 / 60 : Math.min(time - this.movedAt, MAX_STEP);
    if (this.movedAt !== null) resolution.adapt(seconds);
    const isSteered = this.keys.advance(seconds);
    const isMoving = navigation.advance(seconds) || isSteered;
    this.movedAt = isMoving ? time : null;
    // A moving view makes do with the last order. One that has stopped is drawn when its own has come.
    const isSorted = this.sorter.request(axesOf(navigation.view).forward);
    if (!isSorted && !(isMoving && renderer.hasOrder)) return;

    const focal = this.focal();
    resolution.fitCanvas(this.scene.maxFocal / (focal / navigation.view.zoom));
    renderer.draw(navigation.view, focal / this.canvas.clientWidth, isMoving ? resolution.whileMoving : 1);
    this.isStale = isMoving;
    if (this.stage.dataset.state === "loading") this.hint("controls");
    this.setState("moving");
    this.schedule();
  }

  rest() {
    this.setState("resting");
    this.stage.dispatchEvent(new Event("rest"));
  }

  setState(state, message = "") {
    if (this.stage.dataset.state === state) return;
    this.stage.dataset.state = state;
    this.stage.querySelector(".status").textContent = message;
  }

  // Shows one of the page's hints for a while, or with no name hides them.
  hint(name = "") {
    this.stage.dataset.hint = name;
    clearTimeout(this.hintTimer);
    if (name) this.hintTimer = setTimeout(() => this.hint(), 1000 * HINT_SECONDS[name]);
  }

  // Returns the focal length in CSS pixels.
  focal() {
    const { clientWidth, clientHeight } = this.canvas;
    return this.navigation.view.zoom * focalLength(this.scene.framing, clientWidth, clientHeight);
  }

  sharesScrolling() {
    return this.stage.classList.contains("shares-scrolling") && !document.fullscreenElement;
  }

  move(action, ...amounts) {
    this.navigation.move(action, ...amounts);
    this.onNavigation();
  }

  jumpTo(view) {
    this.navigation.jumpTo(view);
    this.onNavigation();
  }

  reset() {
    this.navigation.reset();
    this.onNavigation();
  }

  toggleTour() {
    this.navigation.toggleTour();
    this.onNavigation();
  }

  onNavigation() {
    this.stage.querySelector(".tour").setAttribute("aria-pressed", this.navigation.isTouring);
    this.hint();
    this.redraw();
  }
}
