// Draws the page's GLB with WebGL. It reads only what nerfkit writes: one node, one mesh, and a texture or
// vertex colours.
"use strict";
const canvas = document.querySelector("#model canvas");
const hint = document.querySelector("#hint");
const link = document.querySelector("#model a");

const VERTEX = `#version 300 es
uniform mat4 upright;
uniform vec3 centre;
uniform vec4 view; // yaw, pitch, zoom, and the model's radius
in vec3 POSITION, NORMAL, COLOR_0;
in vec2 TEXCOORD_0;
out vec3 normal, tint;
out vec2 uv;
vec3 turned(vec3 p) {
  p.xz = mat2(cos(view.x), -sin(view.x), sin(view.x), cos(view.x)) * p.xz;
  p.yz = mat2(cos(view.y), sin(view.y), -sin(view.y), cos(view.y)) * p.yz;
  return p;
}
void main() {
  vec3 p = turned((upright * vec4(POSITION, 1)).xyz - centre) / view.w;
  normal = turned(mat3(upright) * NORMAL);
  uv = TEXCOORD_0;
  tint = pow(COLOR_0, vec3(1.0 / 2.2)); // vertex colours are linear
  gl_Position = vec4(3.6 * view.z * p.xy, -p.z, 4.0 - p.z);
}`;
// The texture holds the capture's own light, so shading is faint.
const FRAGMENT = `#version 300 es
precision highp float;
uniform sampler2D image;
uniform bool isTextured;
in vec3 normal, tint;
in vec2 uv;
out vec4 colour;
void main() {
  vec3 surface = isTextured ? texture(image, uv, -0.5).rgb : tint;
  colour = vec4(surface * (0.92 + 0.16 * abs(normalize(normal).z)), 1);
}`;

function parse(address) {
  const text = atob(address.slice(address.indexOf(",") + 1));
  const bytes = Uint8Array.from({ length: text.length }, (_, index) => text.charCodeAt(index));
  const length = new DataView(bytes.buffer).getUint32(12, true);
  const tree = JSON.parse(new TextDecoder().decode(bytes.subarray(20, 20 + length)));
  const chunk = (index) => {
    const start = 28 + length + (tree.bufferViews[index].byteOffset || 0);
    return bytes.buffer.slice(start, start + tree.bufferViews[index].byteLength);
  };
  return { tree, chunk, numbers: (index) => chunk(tree.accessors[index].bufferView) };
}

function sphereAround(positions, matrix) {
  const points = [];
  for (let i = 0; i < positions.length; i += 3) {
    const [x, y, z] = positions.subarray(i, i + 3);
    points.push([0, 1, 2].map((k) => matrix[k] * x + matrix[4 + k] * y + matrix[8 + k] * z + matrix[12 + k]));
  }
  const centre = [0, points.reduce((top, point) => Math.max(top, point[1]), 0) / 2, 0];
  const radius = points.reduce((most, [x, y, z]) => Math.max(most, Math.hypot(x, y - centre[1], z)), 0);
  return { centre, radius };
}

async function upload(gl, { tree, chunk, numbers }) {
  const program = gl.createProgram();
  for (const [kind, source] of [[gl.VERTEX_SHADER, VERTEX], [gl.FRAGMENT_SHADER, FRAGMENT]]) {
    const shader = gl.createShader(kind);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  const { attributes, indices } = tree.meshes[0].primitives[0];
  const buffer = (target, accessor) => {
    gl.bindBuffer(target, gl.createBuffer());
    gl.bufferData(target, numbers(accessor), gl.STATIC_DRAW);
  };
  const colours = tree.images ? ["TEXCOORD_0", 2, gl.FLOAT] : ["COLOR_0", 4, gl.UNSIGNED_BYTE];
  for (const [name, size, type] of [["POSITION", 3, gl.FLOAT], ["NORMAL", 3, gl.FLOAT], colours]) {
    buffer(gl.ARRAY_BUFFER, attributes[name]);
    gl.enableVertexAttribArray(gl.getAttribLocation(program, name));
    gl.vertexAttribPointer(gl.getAttribLocation(program, name), size, type, type !== gl.FLOAT, 0, 0);
  }
  buffer(gl.ELEMENT_ARRAY_BUFFER, indices);
  gl.uniform1i(gl.getUniformLocation(program, "isTextured"), Boolean(tree.images));
  if (tree.images) {
    const image = await createImageBitmap(new Blob([chunk(tree.images[0].bufferView)], { type: tree.images[0].mimeType }));
    gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
    gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGB, gl.RGB, gl.UNSIGNED_BYTE, image);
    gl.generateMipmap(gl.TEXTURE_2D);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAX_LEVEL, 1); // coarser levels mix the atlas's charts
  }
  gl.enable(gl.DEPTH_TEST);

  const matrix = tree.nodes[0].matrix;
  const { centre, radius } = sphereAround(new Float32Array(numbers(attributes.POSITION)), matrix);
  gl.uniformMatrix4fv(gl.getUniformLocation(program, "upright"), false, matrix);
  gl.uniform3fv(gl.getUniformLocation(program, "centre"), centre);
  return ({ yaw, pitch, zoom }) => {
    const side = Math.round(canvas.clientWidth * devicePixelRatio);
    if (canvas.width !== side || canvas.height !== side) canvas.width = canvas.height = side;
    gl.viewport(0, 0, side, side);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.uniform4f(gl.getUniformLocation(program, "view"), yaw, pitch, zoom, radius);
    gl.drawElements(gl.TRIANGLES, tree.accessors[indices].count, tree.accessors[indices].componentType, 0);
  };
}

function control(draw) {
  const view = { yaw: 0, pitch: 0.25, zoom: 1 };
  const pointers = new Map();
  const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
  let sways = !matchMedia("(prefers-reduced-motion)").matches;
  const move = (yaw, pitch, zoom) => {
    sways = false;
    Object.assign(view, { yaw: view.yaw + yaw, pitch: clamp(view.pitch + pitch, -1.5, 1.5), zoom: clamp(view.zoom * zoom, 0.5, 6) });
    requestAnimationFrame(() => draw(view));
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
  canvas.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    pointers.set(event.pointerId, event);
    const other = [...pointers.values()].find((each) => each !== event);
    const apart = (from) => Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
    if (other) move(0, 0, apart(event) / apart(before));
    else move((event.clientX - before.clientX) / 100, (event.clientY - before.clientY) / 100, 1);
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    move(0, 0, Math.exp(-event.deltaY / 500));
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowUp: [0, -0.2], ArrowDown: [0, 0.2] }[event.key];
    if (!step) return;
    event.preventDefault();
    move(...step, 1);
  };
  onresize = () => draw(view);
  const start = performance.now();
  const sway = () => {
    if (!sways) return;
    view.yaw = 0.6 * Math.sin((performance.now() - start) / 1500);
    draw(view);
    requestAnimationFrame(sway);
  };
  draw(view);
  sway();
}

async function main() {
  const gl = canvas.getContext("webgl2");
  if (!link.getAttribute("href")) {
    document.querySelector("#model").remove();
  } else if (!gl) {
    hint.textContent = "This browser has no WebGL 2, so it cannot show the model.";
  } else {
    control(await upload(gl, parse(link.getAttribute("href"))));
    hint.textContent = "Drag to turn it. Scroll or pinch to zoom.";
  }
}
main();
