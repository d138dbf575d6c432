// Projects one Gaussian for each texel, by EWA splatting, as `project` does in models/splats/kernels/reference.py.
// The camera's x is right, its y is down and its z is forward.

// A Gaussian's bytes, 16 in each layer. All but the position are as SPZ stores them.
//   0 position   12 rotation   16 colour   19 opacity   20 log scales   24 higher harmonics
uniform highp usampler2DArray gaussians;
uniform mat3 toCamera;
uniform vec3 eye;
uniform float focal; // in pixels
uniform vec2 size;
uniform float near;

layout(location = 0) out uvec4 footprint; // the centre's x and y, the two standard deviations, and the long axis
layout(location = 1) out uvec2 appearance; // red, green, blue and opacity. It is 0 for a Gaussian that is not seen.

const float BLUR = 0.3;
const float JACOBIAN_LIMIT = 1.3;
const float MAX_TANGENT = 20.0;
const float MAX_HALF = 65000.0;

#define LAYER(layer) texelFetch(gaussians, ivec3(gl_FragCoord.xy, layer), 0)
#define BYTE(at) float((texels[(at) / 16][(at) / 4 % 4] >> ((at) % 4 * 8)) & 255u)
#define BYTES(at) vec3(BYTE(at), BYTE(at + 1), BYTE(at + 2))
#define HARMONIC(index) (BYTES(24 + 3 * index) / 128.0 - 1.0)

uvec4 texels[5];

// The top two bits say which of x, y, z and w is the largest. The other three each have a sign and nine bits.
mat3 rotationOf(uint bits) {
  uvec3 fields = uvec3(bits >> 20, bits >> 10, bits);
  vec3 small = vec3(fields & 511u) * (sqrt(0.5) / 511.0) * (1.0 - vec3(fields & 512u) / 256.0);
  vec4 q = vec4(small, sqrt(max(0.0, 1.0 - dot(small, small))));
  uint largest = bits >> 30;
  q = largest == 0u ? q.wxyz : largest == 1u ? q.xwyz : largest == 2u ? q.xywz : q;
  vec3 squares = q.xyz * q.xyz;
  return mat3(1.0) + 2.0 * mat3(
    -squares.y - squares.z, q.x * q.y + q.w * q.z, q.x * q.z - q.w * q.y,
    q.x * q.y - q.w * q.z, -squares.x - squares.z, q.y * q.z + q.w * q.x,
    q.x * q.z + q.w * q.y, q.y * q.z - q.w * q.x, -squares.x - squares.y
  );
}

vec3 colourAlong(vec3 direction) {
  float x = direction.x, y = direction.y, z = direction.z;
  float xx = x * x, yy = y * y, zz = z * z;
  vec3 colour = 0.5 + 0.28209479 * (BYTES(16) / 255.0 - 0.5) / 0.15;
#if DEGREE >= 1
  texels[2] = LAYER(2);
  colour += 0.48860251 * (-y * HARMONIC(0) + z * HARMONIC(1) - x * HARMONIC(2));
#endif
#if DEGREE >= 2
  colour += 1.09254843 * x * y * HARMONIC(3)
    - 1.09254843 * y * z * HARMONIC(4)
    + 0.31539157 * (2.0 * zz - xx - yy) * HARMONIC(5)
    - 1.09254843 * x * z * HARMONIC(6)
    + 0.54627422 * (xx - yy) * HARMONIC(7);
#endif
#if DEGREE >= 3
  texels[3] = LAYER(3);
  texels[4] = LAYER(4);
  colour += -0.59004359 * y * (3.0 * xx - yy) * HARMONIC(8)
    + 2.89061144 * x * y * z * HARMONIC(9)
    - 0.45704580 * y * (4.0 * zz - xx - yy) * HARMONIC(10)
    + 0.37317633 * z * (2.0 * zz - 3.0 * xx - 3.0 * yy) * HARMONIC(11)
    - 0.45704580 * x * (4.0 * zz - xx - yy) * HARMONIC(12)
    + 1.44530572 * z * (xx - yy) * HARMONIC(13)
    - 0.59004359 * x * (xx - 3.0 * yy) * HARMONIC(14);
#endif
  return max(colour, 0.0);
}

void main() {
  footprint = uvec4(0u);
  appearance = uvec2(0u);
  texels[0] = LAYER(0);
  vec3 offset = uintBitsToFloat(texels[0].xyz) - eye;
  vec3 point = toCamera * offset;
  if (point.z <= near || length(point.xy) >= MAX_TANGENT * point.z) return;
  texels[1] = LAYER(1);

  vec2 tangents = point.xy / point.z;
  vec2 limits = JACOBIAN_LIMIT * size / (2.0 * focal);
  vec2 shear = clamp(tangents, -limits, limits);
  vec3 scales = exp(BYTES(20) / 16.0 - 10.0) * focal / point.z;
  mat3 axes = toCamera * rotationOf(texels[0].w);
  // The pixels that a standard deviation along each of the Gaussian's axes moves, across and down.
  vec3 across = vec3(1.0, 0.0, -shear.x) * axes * scales;
  vec3 down = vec3(0.0, 1.0, -shear.y) * axes * scales;
  float xx = dot(across, across) + BLUR;
  float xy = dot(across, down);
  float yy = dot(down, down) + BLUR;
  // xx yy - xy xy would lose all its digits for a needle.
  vec3 normal = cross(across, down);
  float det = dot(normal, normal) + BLUR * (xx + yy - BLUR);
  float opacity = BYTE(19) / 255.0;
#if ANTIALIASED
  opacity *= sqrt(dot(normal, normal) / det);
#endif
  if (opacity <= 1.01 * MIN_ALPHA) return; // with a margin for its rounding to 16 bits
  vec2 centre = tangents * focal; // from the middle of the image
  vec2 reach = sqrt(2.0 * log(opacity / MIN_ALPHA) * vec2(xx, yy));
  if (any(greaterThan(abs(centre) - reach, size / 2.0))) return;

  // The covariance's eigenvalues.
  float gap = length(vec2((xx - yy) / 2.0, xy));
  float major = (xx + yy) / 2.0 + gap;
  float minor = det / major;
  // Of the two forms of the eigenvector, this takes the one that cannot vanish. A circle may have any.
  float longer = abs(xx - yy) / 2.0 + gap + 1e-9;
  vec2 axis = normalize(xx > yy ? vec2(longer, xy) : vec2(xy, longer));
  vec2 deviations = min(sqrt(vec2(major, minor)), MAX_HALF);

  vec3 colour = colourAlong(normalize(offset));
  footprint = uvec4(floatBitsToUint(centre), packHalf2x16(deviations), packSnorm2x16(axis));
  appearance = uvec2(packHalf2x16(colour.rg), packHalf2x16(vec2(colour.b, opacity)));
}
