// Reads SPZ version 3, and lays its Gaussians out for the GPU. Only their positions are decoded here.

const SPZ_HEADER = 16;
const TEXEL = 16; // bytes

// Returns the file's count and degree, its [count, 3] positions, and `layers` arrays of texels, `width` to a row.
// A Gaussian has one texel in each layer. Together they hold its bytes as shaders/project.frag lists them.
async function readSpz(blob, width) {
  const stream = blob.stream().pipeThrough(new DecompressionStream("gzip"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const header = new DataView(bytes.buffer);
  const count = header.getUint32(8, true);
  const degree = header.getUint8(12);
  const isAntialiased = header.getUint8(14) & 1;
  const positions = readPositions(bytes.subarray(SPZ_HEADER), count, header.getUint8(13));

  const harmonics = 3 * ((degree + 1) ** 2 - 1);
  const layers = Math.ceil((24 + harmonics) / TEXEL);
  const rows = Math.ceil(count / width);
  const layerSize = rows * width * TEXEL;
  const texels = new Uint8Array(layers * layerSize);

  // Copies an attribute of `size` bytes for each Gaussian to `place` among that Gaussian's bytes.
  function copy(source, size, place) {
    const offsets = Int32Array.from({ length: size }, (_, byte) => {
      return Math.floor((place + byte) / TEXEL) * layerSize + ((place + byte) % TEXEL);
    });
    for (let index = 0; index < count; index++) {
      for (let byte = 0; byte < size; byte++) {
        texels[offsets[byte] + index * TEXEL] = source[index * size + byte];
      }
    }
  }

  copy(new Uint8Array(positions.buffer), 12, 0);
  // The file has all the opacities, then the colours, the scales, the rotations and the higher harmonics.
  let start = SPZ_HEADER + 9 * count;
  for (const [size, place] of [[1, 19], [3, 16], [3, 20], [4, 12], [harmonics, 24]]) {
    copy(bytes.subarray(start), size, place);
    start += size * count;
  }
  return { count, degree, isAntialiased, positions, rows, layers, texels: new Uint32Array(texels.buffer) };
}

// Decodes signed 24-bit fixed point.
function readPositions(bytes, count, fractionalBits) {
  const positions = new Float32Array(3 * count);
  const unit = 2 ** -fractionalBits;
  for (let index = 0; index < positions.length; index++) {
    const shifted = (bytes[3 * index] << 8) | (bytes[3 * index + 1] << 16) | (bytes[3 * index + 2] << 24);
    positions[index] = (shifted >> 8) * unit;
  }
  return positions;
}
