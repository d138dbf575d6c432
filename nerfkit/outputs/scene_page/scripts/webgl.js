// Making WebGL's programs, textures and framebuffers.

class Program {
  // `shaders` names a vertex and a fragment shader. Both get each of `constants` as a macro.
  constructor(gl, shaders, constants) {
    const macros = Object.entries(constants).map(([name, value]) => `#define ${name} ${value}`);
    const head = ["#version 300 es", "precision highp float;", "precision highp int;", ...macros].join("\n");
    this.gl = gl;
    this.program = gl.createProgram();
    const compiled = [gl.VERTEX_SHADER, gl.FRAGMENT_SHADER].map((type, index) => {
      const shader = gl.createShader(type);
      gl.shaderSource(shader, `${head}\n${SOURCES[shaders[index]]}`);
      gl.compileShader(shader);
      gl.attachShader(this.program, shader);
      return shader;
    });
    gl.linkProgram(this.program);
    if (!gl.getProgramParameter(this.program, gl.LINK_STATUS)) {
      const logs = [...compiled.map((shader) => gl.getShaderInfoLog(shader)), gl.getProgramInfoLog(this.program)];
      throw new Error(`${shaders.join(" and ")} did not compile: ${logs.join(" ")}`);
    }
    this.uniforms = {};
    for (let index = 0; index < gl.getProgramParameter(this.program, gl.ACTIVE_UNIFORMS); index++) {
      const { name, type } = gl.getActiveUniform(this.program, index);
      this.uniforms[name] = { type, location: gl.getUniformLocation(this.program, name) };
    }
  }

  // Makes this the current program, with these values of its uniforms. A sampler's value is a Texture.
  use(values) {
    const { gl } = this;
    gl.useProgram(this.program);
    for (const [name, { type, location }] of Object.entries(this.uniforms)) {
      const value = values[name];
      if (type === gl.FLOAT) gl.uniform1f(location, value);
      else if (type === gl.FLOAT_VEC2) gl.uniform2fv(location, value);
      else if (type === gl.FLOAT_VEC3) gl.uniform3fv(location, value);
      else if (type === gl.FLOAT_MAT3) gl.uniformMatrix3fv(location, true, value);
      else gl.uniform1i(location, value.unit ?? value);
    }
  }
}

// A texture that stays bound to a unit of its own. Three sizes make an array of layers.
class Texture {
  constructor(gl, unit, format, sizes, filter = gl.NEAREST) {
    this.gl = gl;
    this.unit = unit;
    this.sizes = sizes;
    this.target = sizes.length === 3 ? gl.TEXTURE_2D_ARRAY : gl.TEXTURE_2D;
    this.handle = gl.createTexture();
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(this.target, this.handle);
    if (sizes.length === 3) gl.texStorage3D(this.target, 1, format, ...sizes);
    else gl.texStorage2D(this.target, 1, format, ...sizes);
    for (const name of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER]) gl.texParameteri(this.target, name, filter);
    for (const name of [gl.TEXTURE_WRAP_S, gl.TEXTURE_WRAP_T]) gl.texParameteri(this.target, name, gl.CLAMP_TO_EDGE);
  }

  // Fills it with a Uint32Array.
  upload(channels, values) {
    const { gl, target, sizes } = this;
    gl.activeTexture(gl.TEXTURE0 + this.unit);
    if (sizes.length === 3) gl.texSubImage3D(target, 0, 0, 0, 0, ...sizes, channels, gl.UNSIGNED_INT, values);
    else gl.texSubImage2D(target, 0, 0, 0, ...sizes, channels, gl.UNSIGNED_INT, values);
  }
}

// Binds a framebuffer, and has it draw into these textures.
function attach(gl, framebuffer, textures) {
  gl.bindFramebuffer(gl.FRAMEBUFFER, framebuffer);
  gl.drawBuffers(textures.map((texture, index) => {
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0 + index, gl.TEXTURE_2D, texture.handle, 0);
    return gl.COLOR_ATTACHMENT0 + index;
  }));
  if (gl.checkFramebufferStatus(gl.FRAMEBUFFER) !== gl.FRAMEBUFFER_COMPLETE) {
    throw new Error("the graphics card has no room for it");
  }
}
