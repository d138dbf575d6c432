// Puts a rectangle round each projected Gaussian, out to where its alpha falls to MIN_ALPHA.
// An instance is BATCH rectangles, since GPUs draw instances of four vertices slowly.

uniform highp usampler2D order;
uniform highp usampler2D footprints;
uniform highp usampler2D appearances;
uniform int count;
uniform vec2 size;

out mediump vec4 colour; // not `flat`, which Metal and Direct3D have to emulate
out vec2 offset; // from the centre, in standard deviations

ivec2 texelOf(int index) {
  return ivec2(index % WIDTH, index / WIDTH);
}

void main() {
  gl_Position = vec4(0.0, 0.0, 2.0, 1.0); // which is clipped
  int rank = gl_InstanceID * BATCH + gl_VertexID / 4;
  if (rank >= count) return;
  ivec2 texel = texelOf(int(texelFetch(order, texelOf(rank), 0).x));
  uvec2 appearance = texelFetch(appearances, texel, 0).xy;
  if (appearance.y == 0u) return;

  uvec4 footprint = texelFetch(footprints, texel, 0);
  colour = vec4(unpackHalf2x16(appearance.x), unpackHalf2x16(appearance.y));
  vec2 corner = 2.0 * vec2(gl_VertexID & 1, (gl_VertexID >> 1) & 1) - 1.0;
  offset = corner * sqrt(2.0 * log(colour.a / MIN_ALPHA));
  vec2 lengths = offset * unpackHalf2x16(footprint.z);
  vec2 axis = unpackSnorm2x16(footprint.w);
  vec2 pixel = uintBitsToFloat(footprint.xy) + lengths.x * axis + lengths.y * vec2(-axis.y, axis.x);
  gl_Position = vec4(vec2(2.0, -2.0) * pixel / size, 0.0, 1.0);
}
