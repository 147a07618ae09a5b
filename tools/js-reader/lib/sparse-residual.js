// Sparse residuals (section 12.5).
import { Cursor } from "./bytes.js";
import { check } from "./errors.js";
import { decodeFrames } from "./zstd.js";

const MAX_WORD = 8;
const ESCAPE = 255;

/** A chunk's values, from its base values and its sparse residual. `base` is left as it is. */
export function applySparseResidual(base, stored, type) {
  // Unlike in a grouped residual, a complex32 or complex64 is one word.
  const width = Math.min(type.size, MAX_WORD);
  const wordCount = base.length / width;
  const { gaps, steps, wideCount, planes } = readParts(stored, wordCount, width);

  const values = Buffer.from(base);
  const z = new Uint8Array(width);
  let [position, nextStep, nextWide] = [0, 0, 0];
  for (const gap of gaps) {
    position += gap;
    if (gap === ESCAPE) continue;
    const step = steps[nextStep++];
    if (step === ESCAPE) {
      for (let plane = 0; plane < width; plane++) z[plane] = planes[plane * wideCount + nextWide];
      nextWide++;
    } else {
      z.fill(0)[0] = step + 1;
    }
    addStep(values, position++ * width, z);
  }
  return values;
}

function readParts(stored, wordCount, width) {
  const input = new Cursor(stored, "a residual");
  const [gapCount, stepCount, wideCount] = [input.uint(4), input.uint(4), input.uint(4)];
  const ordered = wideCount <= stepCount && stepCount <= gapCount && gapCount <= wordCount;
  check(ordered && stepCount >= 1, "a sparse residual's counts are malformed");

  const content = new Cursor(decodeFrames(input, gapCount + stepCount + width * wideCount), "a residual's content");
  const [gaps, steps, planes] = [gapCount, stepCount, width * wideCount].map((length) => content.take(length));
  check(gapCount - countEscapes(gaps) === stepCount, "a sparse residual's gaps do not fit its steps");
  check(countEscapes(steps) === wideCount, "a sparse residual's steps do not fit its wide steps");
  const end = gaps.reduce((position, gap) => position + gap, stepCount);
  check(end <= wordCount, "a sparse residual passes the end of its chunk");
  return { gaps, steps, wideCount, planes };
}

const countEscapes = (bytes) => bytes.reduce((count, byte) => count + (byte === ESCAPE), 0);

/** Adds `(z >> 1) XOR (0 - (z AND 1))` to the word at the byte `at`. Byte by byte, so that no width needs a BigInt. */
function addStep(values, at, z) {
  const sign = z[0] & 1 ? 0xff : 0;
  for (let i = 0, carry = 0; i < z.length; i++) {
    const halved = (z[i] >> 1) | (i + 1 < z.length ? (z[i + 1] & 1) << 7 : 0);
    const sum = values[at + i] + (halved ^ sign) + carry;
    values[at + i] = sum;
    carry = sum >> 8;
  }
}
