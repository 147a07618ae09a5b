// The LZ4 block format. It is short enough to write out, with the bounds checks that lz4js lacks.
import { allocate, Cursor } from "./bytes.js";
import { check } from "./errors.js";

const MIN_MATCH = 4;

export function decodeLz4Block(bytes, size) {
  const input = new Cursor(bytes, "an LZ4 block");
  const output = allocate(size);
  let written = 0;
  for (;;) {
    const token = input.uint(1);
    const literals = input.take(readLength(input, token >> 4));
    check(written + literals.length <= size, "an LZ4 block decodes to the wrong size");
    output.set(literals, written);
    written += literals.length;
    if (input.remaining === 0) break;

    const distance = input.uint(2);
    const end = written + readLength(input, token & 15) + MIN_MATCH;
    check(distance >= 1 && distance <= written && end <= size, "an LZ4 match lies outside its block");
    // Byte by byte, since a match may overlap its own output.
    for (; written < end; written++) output[written] = output[written - distance];
  }
  check(written === size, "an LZ4 block decodes to the wrong size");
  return output;
}

function readLength(input, nibble) {
  let length = nibble;
  for (let more = nibble === 15; more;) {
    const byte = input.uint(1);
    length += byte;
    more = byte === 255;
  }
  return length;
}
