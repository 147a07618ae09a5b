// The rules for layouts and paths (sections 4 and 11).
import { check } from "./errors.js";
import { product } from "./grid.js";
import { TYPES } from "./types.js";

const CODECS = ["none", "bytes", "zstd", "gzip", "zlib", "auto", "lz4"];
const PLACEMENTS = ["chunks", "shards", "flat", "blob"];
const RESIDUALS = ["grouped", "sparse"];
const MAX_AXES = 32;
const MAX_CHUNK_BYTES = 2 ** 30;
const MAX_PATH = 800;

export const isCount = (value) => Number.isInteger(value) && value >= 0 && value <= 2 ** 53;

export function isShape(value) {
  if (!Array.isArray(value) || value.length > MAX_AXES || !value.every(isCount)) return false;
  return product(value.filter((length) => length > 0)) <= 2 ** 53;
}

export const fullChunkBytes = ({ dtype, chunks }) => product(chunks) * TYPES.get(dtype).size;

export function checkLayout(layout) {
  const { dtype, shape, chunks, codec, placement, shard, residual } = layout;
  check(TYPES.has(dtype), `a layout has the unknown type ${JSON.stringify(dtype)}`);
  check(CODECS.includes(codec), `a layout has the unknown codec ${JSON.stringify(codec)}`);
  check(PLACEMENTS.includes(placement), `a layout has the unknown placement ${JSON.stringify(placement)}`);
  check(isShape(shape), "a layout has a malformed shape");

  const isPerAxis = (lengths) => isShape(lengths) && lengths.length === shape.length && !lengths.includes(0);
  const fits = isPerAxis(chunks) && chunks.every((length, axis) => length <= Math.max(1, shape[axis]));
  check(fits, "a layout's chunks do not fit its shape");
  check(fullChunkBytes(layout) <= MAX_CHUNK_BYTES, "a chunk exceeds 1 GiB");
  check(placement === "shards" ? isPerAxis(shard) : shard == null, "a layout's shard does not fit its placement");
  check(placement === "blob" ? RESIDUALS.includes(residual) : residual == null, "a layout's residual does not fit it");
  check(placement === "blob" || (placement === "flat") === (codec === "none"), "a codec does not fit its placement");
  check(codec !== "none" || isContiguous(layout), "the codec none needs a contiguous grid");
}

function isContiguous({ shape, chunks }) {
  const first = chunks.findIndex((length) => length > 1);
  return first < 0 || shape.includes(0) || chunks.every((length, axis) => axis <= first || length === shape[axis]);
}

function isSafeSegment(segment) {
  return /^(?!\.|__)[\w.-]{1,255}$/.test(segment) && !segment.endsWith(".__lock") && !/^zarr\.json$/i.test(segment);
}

export function checkPaths(paths) {
  for (const path of paths) {
    const safe = typeof path === "string" && path.length <= MAX_PATH && path.split("/").every(isSafeSegment);
    check(safe, `the path ${JSON.stringify(path)} is not allowed`);
  }
  const folded = new Set(paths.map((path) => path.toLowerCase()));
  check(folded.size === paths.length, "two arrays have one path");
  for (const path of folded) {
    for (const slash of path.matchAll(/\//g)) {
      check(!folded.has(path.slice(0, slash.index)), `the path ${path} lies below another`);
    }
  }
}

/** The key of the object that holds the chunk at `coordinates`. */
export function objectKey(path, { placement, shard }, coordinates) {
  if (placement === "blob") return `__tsckpt__/blobs/${path}`;
  const numbers = coordinates.map((x, axis) => {
    if (placement === "flat") return 0;
    return placement === "shards" ? Math.floor(x / shard[axis]) : x;
  });
  return [`${path}/c`, ...numbers].join(".");
}
