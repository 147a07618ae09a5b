// Blosc frames (section 6.1).
import { allocate, Cursor } from "./bytes.js";
import { check } from "./errors.js";
import { decodeLz4Block } from "./lz4.js";
import { decodeFrame, onlyFrame } from "./zstd.js";

const VERSIONS = 0x0102;
const SHUFFLED = 0x01;
const COPIED = 0x02;
const MIN_BLOCK_ELEMENTS = 128;
const COMPRESSORS = {
  auto: { flag: 0x80, decode: (bytes, size) => decodeFrame(onlyFrame(bytes), size) },
  lz4: { flag: 0x20, decode: decodeLz4Block },
};

export function decodeBlosc(frame, codec, size, elementSize) {
  const compressor = COMPRESSORS[codec];
  const header = new Cursor(frame, "a Blosc frame");
  const [versions, flags, typesize, nbytes, blocksize, cbytes] = [2, 1, 1, 4, 4, 4].map((width) => header.uint(width));
  check(versions === VERSIONS, "a Blosc frame has unknown versions");
  check((flags & ~COPIED) === (SHUFFLED | compressor.flag), "a Blosc frame's flags do not fit its codec");
  check(nbytes === size, "a Blosc frame decodes to the wrong size");
  check(typesize === elementSize, "a Blosc frame's typesize does not fit its type");
  check(blocksize % typesize === 0 && blocksize > 0 && blocksize <= nbytes, "a Blosc frame has a wrong blocksize");
  check(cbytes === frame.length, "a Blosc frame is not as long as its header says");

  if (flags & COPIED) {
    check(header.remaining === nbytes, "a copied Blosc frame has the wrong size");
    return header.take(nbytes);
  }
  check(blocksize >= MIN_BLOCK_ELEMENTS * typesize, "a Blosc frame's blocks are too short");
  const output = allocate(nbytes);
  for (let start = 0; start < nbytes; start += blocksize) {
    const block = output.subarray(start, start + blocksize);
    const streams = new Cursor(frame, "a Blosc frame", header.uint(4));
    const elements = block.length / typesize;
    const joined = block.length < blocksize && new Cursor(readStream(streams, block.length, compressor), "a block");
    for (let plane = 0; plane < typesize; plane++) {
      const bytes = joined ? joined.take(elements) : readStream(streams, elements, compressor);
      scatterPlane(bytes, block, plane, typesize);
    }
  }
  return output;
}

function readStream(cursor, size, compressor) {
  const bytes = cursor.take(cursor.uint(4));
  return bytes.length === size ? bytes : compressor.decode(bytes, size);
}

/** Puts `bytes[i]` at byte `plane` of element `i` of `target`. */
export function scatterPlane(bytes, target, plane, elementSize) {
  for (let i = 0, n = bytes.length, at = plane; i < n; i++, at += elementSize) target[at] = bytes[i];
}
