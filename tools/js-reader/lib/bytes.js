import { constants } from "node:buffer";
import { check } from "./errors.js";

/** Zeroed bytes with a buffer of their own, so that any typed array can view them. */
export function allocate(size) {
  check(size <= constants.MAX_LENGTH, `${size} bytes do not fit in one buffer`, "unsupported");
  return Buffer.alloc(size);
}

export function viewAs(TypedArray, bytes) {
  const aligned = bytes.byteOffset % TypedArray.BYTES_PER_ELEMENT === 0 ? bytes : new Uint8Array(bytes);
  return new TypedArray(aligned.buffer, aligned.byteOffset, aligned.length / TypedArray.BYTES_PER_ELEMENT);
}

export const bitAt = (bitmap, i) => (bitmap[i >>> 3] >>> (i & 7)) & 1;

export function checkSpareBits(bitmap, usedBits, what) {
  const used = usedBits % 8;
  check(used === 0 || bitmap.at(-1) >>> used === 0, `${what} has spare bits set`);
}

/** Reads bytes front to back, and refuses to pass their end. */
export class Cursor {
  constructor(bytes, what, position = 0) {
    this.bytes = bytes;
    this.what = what;
    this.position = position;
  }

  get remaining() {
    return this.bytes.length - this.position;
  }

  take(length) {
    check(length <= this.remaining, `${this.what} ends early`);
    this.position += length;
    return this.bytes.subarray(this.position - length, this.position);
  }

  /** A little-endian unsigned integer of `width` bytes. */
  uint(width) {
    return this.take(width).reduceRight((value, byte) => value * 256 + byte, 0);
  }
}
