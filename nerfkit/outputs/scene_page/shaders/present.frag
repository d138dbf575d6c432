// Stretches the part of the blended image that was drawn over the canvas.

uniform mediump sampler2D image;
uniform vec2 size; // of that part
in vec2 place;
out mediump vec4 colour;

void main() {
  vec2 pixel = min(place * size, size - 0.5);
  colour = vec4(texture(image, pixel / vec2(textureSize(image, 0))).rgb, 1.0);
}
