// Zstandard frames (RFC 8878). The library allocates whatever a frame claims and does not say where one ends,
// so the headers are read here first.
import { decompress, init } from "@bokuweb/zstd-wasm";
import { allocate, Cursor } from "./bytes.js";
import { check, refuse } from "./errors.js";

await init();

const MAGIC = 0xfd2fb528;
const RLE_BLOCK = 1;

/** Takes one frame from `cursor`. Its `size` is null if the frame does not state one. */
function takeFrame(cursor) {
  const start = cursor.position;
  check(cursor.uint(4) === MAGIC, "a Zstandard frame has the wrong magic number");
  const descriptor = cursor.uint(1);
  const singleSegment = (descriptor >> 5) & 1;
  const windowBytes = 1 - singleSegment;
  const dictionaryBytes = [0, 1, 2, 4][descriptor & 3];
  const sizeBytes = [singleSegment, 2, 4, 8][descriptor >> 6];
  const checksumBytes = descriptor & 4 ? 4 : 0;

  cursor.take(windowBytes + dictionaryBytes);
  const size = sizeBytes === 0 ? null : cursor.uint(sizeBytes) + (sizeBytes === 2 ? 256 : 0);
  for (let last = false; !last;) {
    const header = cursor.uint(3);
    last = (header & 1) === 1;
    cursor.take(((header >> 1) & 3) === RLE_BLOCK ? 1 : header >> 3);
  }
  cursor.take(checksumBytes);
  return { bytes: cursor.bytes.subarray(start, cursor.position), size };
}

export function decodeFrame(frame, size) {
  check((frame.size ?? size) === size, "a Zstandard frame decodes to the wrong size");
  let decoded;
  try {
    decoded = decompress(frame.bytes, { defaultHeapSize: size });
  } catch {
    refuse("a Zstandard frame cannot be decoded");
  }
  check(decoded.length === size, "a Zstandard frame decodes to the wrong size");
  return decoded;
}

/** The `size` bytes of a residual's content, from the frames that are the rest of `input`. */
export function decodeFrames(input, size) {
  const content = allocate(size);
  let filled = 0;
  do {
    const frame = takeFrame(input);
    check(frame.size !== null && filled + frame.size <= size, "a residual's frames do not fit its size");
    content.set(decodeFrame(frame, frame.size), filled);
    filled += frame.size;
  } while (input.remaining > 0);
  check(filled === size, "a residual's frames do not fit its size");
  return content;
}

/** The frame that `bytes` consists of. */
export function onlyFrame(bytes) {
  const cursor = new Cursor(bytes, "a Zstandard frame");
  const frame = takeFrame(cursor);
  check(cursor.remaining === 0, "bytes follow a Zstandard frame");
  return frame;
}
