// A Gaussian's premultiplied colour at one pixel. It has no `discard`, which is slow on phones.

in mediump vec4 colour;
in vec2 offset;
out mediump vec4 premultiplied;

const float MAX_ALPHA = 0.99;

void main() {
  mediump float alpha = min(colour.a * exp(-0.5 * dot(offset, offset)), MAX_ALPHA);
  premultiplied = vec4(colour.rgb, 1.0) * alpha * step(MIN_ALPHA, alpha);
}
