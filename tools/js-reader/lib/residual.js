// The stored form of grouped residuals (section 12.3).
import { scatterPlane } from "./blosc.js";
import { allocate, bitAt, checkSpareBits, Cursor, viewAs } from "./bytes.js";
import { check } from "./errors.js";
import { applySteps, groupKeys, WORD_ARRAYS } from "./steps.js";
import { decodeFrames } from "./zstd.js";

const CELL_BYTES = 128;
const MAX_DEPTH = 10;
const MAX_HEADER_BYTES = 3331;
const KEYS = 256;

/** A chunk's values, from its base values and its residual. `base` is left as it is. */
export function applyResidual(base, stored, type) {
  const cells = Math.floor(base.length / CELL_BYTES);
  const maskBytes = Math.ceil(cells / 8);
  const { masked, content } = decompress(stored, base.length + maskBytes + MAX_HEADER_BYTES);
  const ranges = masked ? changedRanges(content.take(maskBytes), cells, base.length) : [[0, base.length]];

  const changed = allocate(ranges.reduce((total, [start, end]) => total + end - start, 0));
  let gathered = 0;
  for (const [start, end] of ranges) {
    changed.set(base.subarray(start, end), gathered);
    gathered += end - start;
  }
  moveWords(viewAs(WORD_ARRAYS[type.word], changed), content, type);
  if (!masked) return changed;

  const values = Buffer.from(base);
  const moved = new Cursor(changed, "a residual");
  for (const [start, end] of ranges) values.set(moved.take(end - start), start);
  return values;
}

function decompress(stored, maxSize) {
  const input = new Cursor(stored, "a residual");
  const size = input.uint(4);
  const masked = input.uint(1);
  check(size <= maxSize && masked <= 1, "a residual's header is malformed");
  return { masked, content: new Cursor(decodeFrames(input, size), "a residual's content") };
}

/** The byte ranges that take part: the cells whose bit is set, and what follows the last whole cell. */
function changedRanges(mask, cells, size) {
  checkSpareBits(mask, cells, "a cell mask");
  const ranges = [];
  for (let cell = 0; cell < cells; cell++) {
    if (bitAt(mask, cell)) ranges.push([cell * CELL_BYTES, (cell + 1) * CELL_BYTES]);
  }
  ranges.push([cells * CELL_BYTES, size]);
  return ranges;
}

function moveWords(words, content, type) {
  const shift = content.uint(1);
  check(shift < 8 * type.word, "a residual's shift is too large");
  const groups = readGroups(content, type.word, words.length);

  const zs = allocate(words.byteLength);
  const starts = new Uint32Array(KEYS);
  let start = 0;
  for (const { key, count, depths } of groups) {
    starts[key] = start;
    const group = zs.subarray(start * type.word);
    depths.forEach((depth, plane) => scatterPlane(readSparse(content, count, depth), group, plane, type.word));
    start += count;
  }
  check(content.remaining === 0, "a residual's content has bytes left over");

  const keys = groupKeys(words, type);
  const counts = new Uint32Array(KEYS);
  for (let i = 0; i < keys.length; i++) counts[keys[i]]++;
  const agree = groups.every(({ key, count }) => counts[key] === count);
  check(agree, "a residual's groups are not those of the base", "base mismatch");
  applySteps(words, keys, viewAs(WORD_ARRAYS[type.word], zs), starts, shift, type);
}

function readGroups(content, planes, wordCount) {
  const groups = [];
  for (let left = content.uint(2); left > 0; left--) {
    const group = { key: content.uint(1), count: content.uint(4), depths: content.take(planes) };
    const rises = group.key > (groups.at(-1)?.key ?? -1);
    check(rises && group.count >= 1 && Math.max(...group.depths) <= MAX_DEPTH, "a residual's group is malformed");
    groups.push(group);
  }
  // No base could put this right, so it is damage.
  check(groups.reduce((total, { count }) => total + count, 0) === wordCount, "a residual's groups do not add up");
  return groups;
}

function readSparse(content, length, depth) {
  if (depth === 0) return content.take(length);
  const bitmap = readSparse(content, Math.ceil(length / 8), depth - 1);
  checkSpareBits(bitmap, length, "a bitmap");
  const string = allocate(length);
  const rest = content.bytes.subarray(content.position);
  let used = 0;
  for (let byte = 0; byte < bitmap.length; byte++) {
    for (let bits = bitmap[byte], at = 8 * byte; bits !== 0; bits >>= 1, at++) {
      if (bits & 1) string[at] = rest[used++];
    }
  }
  content.take(used); // Refuses if the loop ran past the end.
  return string;
}
