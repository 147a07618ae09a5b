// An open checkpoint: its tensors, trees, id and base.
import { dirname, isAbsolute, resolve } from "node:path";
import { openContainer } from "./container.js";
import { arrayCount, bindEncoding } from "./encodings.js";
import { check } from "./errors.js";
import { parseExact } from "./exact-json.js";
import { xxh128 } from "./hashes.js";
import { parseManifest } from "./manifest.js";
import { StoredArray } from "./stored-array.js";
import { ChunkTable } from "./table.js";
import { decodeText, encodeText, nameBytes } from "./text.js";
import { decodeTree } from "./tree.js";

const MAX_DELTAS = 32;

/** Opens a checkpoint. `base` takes the place of a delta's hint: a path, or a chain's paths, nearest first. */
export function open(path, { base = [] } = {}) {
  const basePaths = [base].flat().map((basePath) => resolve(basePath));
  return openInChain(resolve(path), basePaths, []);
}

function openInChain(path, basePaths, writeIdsAbove) {
  const container = openContainer(path);
  try {
    return new Checkpoint(path, container, basePaths, writeIdsAbove);
  } catch (error) {
    container.close();
    throw error;
  }
}

class Checkpoint {
  #container;
  #manifestBytes;
  #table;
  #basePaths;
  #writeIds;
  #base = null;
  #byName;

  constructor(path, container, basePaths, writeIdsAbove) {
    this.#container = container;
    this.#basePaths = basePaths;
    this.#manifestBytes = container.readManifest();
    this.path = path;
    this.manifest = parseManifest(this.#manifestBytes);

    const { write_id: writeId, base, table, tensors } = this.manifest;
    check(!writeIdsAbove.includes(writeId), `${path} occurs twice in its chain of bases`);
    this.#writeIds = [...writeIdsAbove, writeId];
    check(base == null || this.#writeIds.length <= MAX_DELTAS, `the chain has more than ${MAX_DELTAS} deltas`);

    this.#table = new ChunkTable(container, table);
    this.tensors = tensors.name.map((_, index) => this.#makeTensor(index));
    this.#byName = new Map(this.tensors.map((tensor) => [tensor.nameBytes.toString("hex"), tensor]));
    check(this.#byName.size === this.tensors.length, "two tensors have one name");
  }

  /** The tensor called `name`: `{ name, dtype, shape, framework, read() }`. */
  tensor(name) {
    const tensor = this.#byName.get(encodeText(name).toString("hex"));
    check(tensor, `no tensor is named ${JSON.stringify(name)}`, "not found");
    return tensor;
  }

  /** The saved state. Its tensors are those of `tensors`, and are not read. */
  tree() {
    return decodeTree(this.#exactField("tree"), this.tensors);
  }

  metadata() {
    const metadata = decodeTree(this.#exactField("metadata"), []);
    check(metadata instanceof Map || metadata.tag === "ordered", "the metadata is not a mapping");
    return metadata;
  }

  /** Computes the id from the chunk table (section 7). It reads no values and needs no base. */
  computeId() {
    const sorted = this.tensors.toSorted((a, b) => Buffer.compare(a.nameBytes, b.nameBytes));
    const records = sorted.flatMap((tensor) => [
      `${tensor.nameBytes.length}:`,
      tensor.nameBytes,
      `${tensor.encodingText}\n`,
      ...tensor.arrays.map((array) => array.hash()),
    ]);
    return xxh128(records).toString("hex");
  }

  close() {
    this.#base?.close();
    this.#container.close();
  }

  #exactField(field) {
    return parseExact(this.#manifestBytes.toString()).get(field);
  }

  #makeTensor(index) {
    const { tensors, kinds } = this.manifest;
    const { framework, encoding } = kinds[tensors.kind[index]];
    const arrays = Array.from({ length: arrayCount(encoding) }, (_, k) => this.#makeArray(tensors.array[index], k));
    const { dtype, shape, text, read } = bindEncoding(encoding, arrays);
    const bytes = nameBytes(tensors.name[index]);
    return { name: decodeText(bytes), nameBytes: bytes, dtype, shape, framework, encodingText: text, arrays, read };
  }

  /** The `k`-th stored array of a tensor whose first has the index `first`. */
  #makeArray(first, k) {
    const { arrays, layouts } = this.manifest;
    const index = first + k;
    check(index < arrays.path.length, "an array index is out of range");
    return new StoredArray({
      container: this.#container,
      table: this.#table,
      path: arrays.path[index],
      layout: layouts[arrays.layout[index]],
      firstRow: arrays.row[index],
      findBase: () => this.#baseArray(nameBytes(arrays.base[index]), k),
    });
  }

  #baseArray(name, k) {
    this.#base ??= this.#openBase();
    const array = this.#base.#byName.get(name.toString("hex"))?.arrays[k];
    check(array, `the base lacks the counterpart ${JSON.stringify(decodeText(name))}`, "base mismatch");
    return array;
  }

  #openBase() {
    const { id, hint } = this.manifest.base;
    const [path = this.#followHint(hint), ...further] = this.#basePaths;
    const base = openInChain(path, further, this.#writeIds);
    const matches = id == null || id === base.manifest.id;
    if (!matches) base.close();
    check(matches, `${path} has the id ${base.manifest.id}, not ${id}`, "base mismatch");
    return base;
  }

  #followHint(hint) {
    // A colon in the first segment marks a URL, the Hub or a drive.
    const isRelativePath = hint && !isAbsolute(hint) && !/^[^/]*:|[\\\0]/.test(hint);
    check(isRelativePath, `the hint ${JSON.stringify(hint ?? null)} is no relative path; name the base`, "not found");
    return resolve(dirname(this.path), hint);
  }
}
