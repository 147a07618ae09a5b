// Prints, as JSON, the bytes that stock zarrita reads for each named array, or the name of its error.
// Usage: node zarrita-dump.js CHECKPOINT NAME...
import { readFileSync, statSync } from "node:fs";
import { FileSystemStore, ZipFileStore } from "@zarrita/storage";
import * as zarr from "zarrita";

const [path, ...names] = process.argv.slice(2);
const store = statSync(path).isDirectory()
  ? new FileSystemStore(path)
  : ZipFileStore.fromBlob(new Blob([readFileSync(path)]));

const found = {};
for (const name of names) {
  try {
    const array = await zarr.open.v3(zarr.root(store).resolve(name), { kind: "array" });
    const { data } = array.shape.length ? await zarr.get(array) : await array.getChunk([]);
    found[name] = (array.dtype === "bool" ? Buffer.from([...data]) : Buffer.from(data.buffer)).toString("hex");
  } catch (error) {
    found[name] = { error: error.name };
  }
}
console.log(JSON.stringify(found));
