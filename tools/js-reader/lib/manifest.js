// Parses the manifest and checks its structure (sections 2, 10 and 12).
import { isUtf8 } from "node:buffer";
import { check, refuse } from "./errors.js";
import { gridShape, product } from "./grid.js";
import { crc32c } from "./hashes.js";
import { checkLayout, checkPaths, isCount } from "./layout.js";
import { ROWS_PER_PAGE } from "./table.js";

const HEAD_BYTES = 21;
const FEATURES = ["delta", "sparse_residual", "typed_values", "composite_tensors"];
const FRAMEWORKS = ["numpy", "torch", "jax"];

const isString = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isId = (value) => isString(value) && /^[0-9a-f]{32}$/.test(value);
const listOf = (isItem) => (value) => Array.isArray(value) && value.every(isItem);

const REQUIRED_FIELDS = {
  id: isId,
  write_id: isId,
  created: isString,
  writer: isString,
  metadata: isObject,
  tree: (value) => value !== undefined,
  kinds: listOf((kind) => isObject(kind) && FRAMEWORKS.includes(kind.framework)),
  layouts: listOf(isObject),
  tensors: isObject,
  arrays: isObject,
  table: (table) => isObject(table) && isCount(table.rows) && listOf(isCount)(table.pages),
};

export function parseManifest(bytes) {
  const head = /^\{"crc32c":"([0-9a-f]{8})",$/.exec(bytes.toString("latin1", 0, HEAD_BYTES));
  check(head && parseInt(head[1], 16) === crc32c(bytes.subarray(HEAD_BYTES)), "the manifest fails its checksum");
  check(isUtf8(bytes), "the manifest is not UTF-8");
  let manifest;
  try {
    manifest = JSON.parse(bytes.toString());
  } catch {
    refuse("the manifest is not JSON");
  }

  // This comes first, since a newer file may break any of the other rules.
  checkVersion(manifest);
  for (const [field, isValid] of Object.entries(REQUIRED_FIELDS)) {
    check(isValid(manifest[field]), `the manifest's ${field} is missing or malformed`);
  }
  manifest.layouts.forEach(checkLayout);
  checkColumns(manifest);
  checkDelta(manifest);
  return manifest;
}

function checkVersion({ format, version, features }) {
  check(format === "tensorstore_ckpt", "the manifest is of another format");
  check(isCount(version) && version >= 1, "the manifest's version is malformed");
  check(version === 1, `the version ${version} is newer than this reader`, "unsupported");
  check(listOf(isString)(features), "the manifest's features are malformed");
  for (const name of features) {
    check(FEATURES.includes(name), `unknown feature ${JSON.stringify(name)}`, "unsupported");
  }
}

function checkColumns({ kinds, layouts, tensors, arrays, table }) {
  const arrayColumns = [arrays.path, arrays.layout, arrays.row, arrays.base ?? arrays.path];
  for (const columns of [[tensors.name, tensors.kind, tensors.array], arrayColumns]) {
    check(columns.every(Array.isArray), "a column is missing");
    check(new Set(columns.map((column) => column.length)).size === 1, "columns differ in length");
  }
  const indexes = (list) => listOf((index) => isCount(index) && index < list.length);
  check(indexes(kinds)(tensors.kind), "a kind index is out of range");
  check(indexes(arrays.path)(tensors.array), "an array index is out of range");
  check(indexes(layouts)(arrays.layout), "a layout index is out of range");
  checkPaths(arrays.path);

  check(table.pages.length === Math.ceil(table.rows / ROWS_PER_PAGE), "the table's pages do not fit its rows");
  arrays.row.forEach((row, i) => {
    const chunkCount = product(gridShape(layouts[arrays.layout[i]]));
    check(isCount(row) && row + chunkCount <= table.rows, "an array's rows lie past the table's end");
  });
}

function checkDelta({ features, base, arrays, layouts }) {
  const isSparse = layouts.some(({ residual }) => residual === "sparse");
  check(!isSparse || features.includes("sparse_residual"), "a sparse residual needs its feature");
  const isBlob = arrays.layout.map((index) => layouts[index].placement === "blob");
  const marks = [features.includes("delta"), base != null, arrays.base != null, isBlob.includes(true)];
  if (!marks.includes(true)) return;
  check(!marks.includes(false), "a delta needs its feature, a base, the column arrays.base and a blob");
  const wellFormed = isObject(base) && (base.id == null || isId(base.id)) && isString(base.hint ?? "");
  check(wellFormed, "the manifest's base is malformed");
  isBlob.forEach((blob, i) => check(!blob || arrays.base[i] !== null, "a blob has no counterpart"));
}
