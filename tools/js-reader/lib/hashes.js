import { createCRC32, createXXHash128 } from "hash-wasm";

const CASTAGNOLI = 0x82f63b78;
const [crc, xxh] = await Promise.all([createCRC32(CASTAGNOLI), createXXHash128()]);

export function crc32c(bytes) {
  return parseInt(crc.init().update(bytes).digest("hex"), 16);
}

/** The 16 canonical bytes of XXH3-128 over `parts`, end to end. */
export function xxh128(parts) {
  xxh.init();
  for (const part of parts) xxh.update(part);
  return Buffer.from(xxh.digest("binary"));
}
