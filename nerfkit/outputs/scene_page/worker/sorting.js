// Orders the Gaussians from the back to the front, by their centres' depths along the camera's axis.
// That order depends on where the camera looks, and not on where it is.

const DIGIT_BITS = 11;
const DIGIT_MASK = (1 << DIGIT_BITS) - 1;

class DepthSort {
  constructor(positions) {
    const count = positions.length / 3;
    this.positions = positions;
    this.keys = [new Uint32Array(count), new Uint32Array(count)];
    this.spare = new Uint32Array(count);
  }

  // Fills `order` with the Gaussians' indices. A radix sort of all 32 bits suits a near subject and a far sky alike.
  sort([x, y, z], order) {
    const { positions, keys, spare } = this;
    const bits = keys[0];
    const depths = new Float32Array(bits.buffer);
    for (let index = 0; index < bits.length; index++) {
      depths[index] = x * positions[3 * index] + y * positions[3 * index + 1] + z * positions[3 * index + 2];
      // A negative float's bits already rise as it falls. A positive one's do once they are flipped.
      if (bits[index] < 0x80000000) bits[index] ^= 0x7fffffff;
      spare[index] = index;
    }
    sortByDigit(0, keys[0], spare, keys[1], order);
    sortByDigit(DIGIT_BITS, keys[1], order, keys[0], spare);
    sortByDigit(2 * DIGIT_BITS, keys[0], spare, keys[1], order);
  }
}

// One stable counting sort, by the digit of the keys that starts at bit `shift`.
function sortByDigit(shift, keys, values, sortedKeys, sortedValues) {
  const starts = new Uint32Array(DIGIT_MASK + 2);
  for (let index = 0; index < keys.length; index++) starts[((keys[index] >>> shift) & DIGIT_MASK) + 1]++;
  for (let digit = 1; digit < starts.length; digit++) starts[digit] += starts[digit - 1];
  for (let index = 0; index < keys.length; index++) {
    const place = starts[(keys[index] >>> shift) & DIGIT_MASK]++;
    sortedKeys[place] = keys[index];
    sortedValues[place] = values[index];
  }
}
