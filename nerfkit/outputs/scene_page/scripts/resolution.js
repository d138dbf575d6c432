// How many pixels to draw. Blending costs by the pixel, and a phone has many pixels for its GPU.

const MAX_PIXEL_RATIO = 2;
const MAX_PIXELS = 2.5e6;
const FRAME_SECONDS = { slow: 1 / 25, quick: 1 / 45 };
const MIN_SCALE = 0.35;

class Resolution {
  constructor(gl) {
    this.canvas = gl.canvas;
    this.maxSide = gl.getParameter(gl.MAX_TEXTURE_SIZE);
    this.whileMoving = 1; // times the canvas's resolution. A view at rest gets all of it.
  }

  // Gives the canvas the pixels that suit its size on the screen. The scene has no use for more than `usefulRatio`.
  fitCanvas(usefulRatio) {
    const { canvas } = this;
    const { clientWidth, clientHeight } = canvas;
    const forPixels = Math.sqrt(MAX_PIXELS / (clientWidth * clientHeight));
    const forTexture = this.maxSide / Math.max(clientWidth, clientHeight);
    const ratio = Math.min(devicePixelRatio, MAX_PIXEL_RATIO, Math.max(1, usefulRatio), forPixels, forTexture);
    const [width, height] = [clientWidth, clientHeight].map((length) => Math.max(1, Math.round(length * ratio)));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  }

  // Learns from the seconds between two frames of a movement.
  adapt(seconds) {
    if (seconds > FRAME_SECONDS.slow) this.whileMoving *= Math.max(0.7, (FRAME_SECONDS.slow / seconds) ** 0.25);
    if (seconds < FRAME_SECONDS.quick) this.whileMoving *= 1.02;
    this.whileMoving = clamp(this.whileMoving, MIN_SCALE, 1);
  }
}
