// Draws Gaussians in three passes: project each one once, blend them from the back to the front, and show the result.

const TEXTURE_WIDTH = 2048; // the largest that every device has
const BATCH = 4096; // rectangles in an instance

class Renderer {
  constructor(gl, { count, degree, isAntialiased, rows, layers, texels }, { near, background }) {
    Object.assign(this, { gl, count, rows, near, background });
    const constants = { DEGREE: degree, ANTIALIASED: isAntialiased, WIDTH: TEXTURE_WIDTH, BATCH, MIN_ALPHA: 1 / 255 };
    this.projecting = new Program(gl, ["cover.vert", "project.frag"], constants);
    this.blending = new Program(gl, ["splat.vert", "splat.frag"], constants);
    this.presenting = new Program(gl, ["cover.vert", "present.frag"], constants);

    this.gaussians = new Texture(gl, 0, gl.RGBA32UI, [TEXTURE_WIDTH, rows, layers]);
    this.gaussians.upload(gl.RGBA_INTEGER, texels);
    this.order = new Texture(gl, 1, gl.R32UI, [TEXTURE_WIDTH, rows]);
    this.footprints = new Texture(gl, 2, gl.RGBA32UI, [TEXTURE_WIDTH, rows]);
    this.appearances = new Texture(gl, 3, gl.RG32UI, [TEXTURE_WIDTH, rows]);
    this.projected = gl.createFramebuffer();
    attach(gl, this.projected, [this.footprints, this.appearances]);

    // Blending in 8 bits would round after each of a pixel's Gaussians, and clip the colours that are over 1.
    const hasFloats = gl.getExtension("EXT_color_buffer_float") ?? gl.getExtension("EXT_color_buffer_half_float");
    this.imageFormat = hasFloats ? gl.RGBA16F : gl.RGBA8;
    this.image = null;
    this.blended = gl.createFramebuffer();

    const corners = [0, 1, 2, 2, 1, 3];
    const indices = Uint16Array.from({ length: 6 * BATCH }, (_, at) => 4 * Math.floor(at / 6) + corners[at % 6]);
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, indices, gl.STATIC_DRAW);
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
    gl.disable(gl.DITHER);
    this.hasOrder = false;
    this.fences = [];
  }

  setOrder(order) {
    this.order.upload(this.gl.RED_INTEGER, order);
    this.hasOrder = true;
  }

  // Returns how many frames the GPU has yet to finish.
  backlog() {
    const { gl, fences } = this;
    while (fences.length && gl.getSyncParameter(fences[0], gl.SYNC_STATUS) === gl.SIGNALED) {
      gl.deleteSync(fences.shift());
    }
    return fences.length;
  }

  // Draws a view at `scale` times the canvas's resolution. `focal` is in widths of the canvas.
  draw(view, focal, scale) {
    const { gl } = this;
    const whole = [gl.drawingBufferWidth, gl.drawingBufferHeight];
    const size = whole.map((length) => Math.ceil(length * scale));
    this.fitImage(whole);
    const { right, down, forward } = axesOf(view);
    const camera = { toCamera: [...right, ...down, ...forward], eye: eyeOf(view), focal: focal * size[0], size };
    const uniforms = { ...this, ...camera };

    gl.bindFramebuffer(gl.FRAMEBUFFER, this.projected);
    gl.viewport(0, 0, TEXTURE_WIDTH, this.rows);
    this.projecting.use(uniforms);
    gl.drawArrays(gl.TRIANGLES, 0, 3);

    gl.bindFramebuffer(gl.FRAMEBUFFER, this.blended);
    gl.viewport(0, 0, ...size);
    gl.clearColor(...this.background, 1);
    gl.clear(gl.COLOR_BUFFER_BIT);
    gl.enable(gl.BLEND);
    this.blending.use(uniforms);
    gl.drawElementsInstanced(gl.TRIANGLES, 6 * BATCH, gl.UNSIGNED_SHORT, 0, Math.ceil(this.count / BATCH));
    gl.disable(gl.BLEND);

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.viewport(0, 0, ...whole);
    this.presenting.use(uniforms);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
    this.fences.push(gl.fenceSync(gl.SYNC_GPU_COMMANDS_COMPLETE, 0));
    gl.flush();
  }

  fitImage(sizes) {
    const { gl } = this;
    if (this.image?.sizes.every((length, axis) => length === sizes[axis])) return;
    if (this.image) gl.deleteTexture(this.image.handle);
    this.image = new Texture(gl, 4, this.imageFormat, sizes, gl.LINEAR);
    attach(gl, this.blended, [this.image]);
  }
}
