// The arithmetic of residuals (section 12.3, "Groups" and "Steps").
// Words of 64 bits need BigInt, which is too slow for the narrower ones, so each has its own loop.

export const WORD_ARRAYS = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array, 8: BigUint64Array };

/** The group key of each base word. */
export function groupKeys(words, { word, mantissa, exponent }) {
  const keys = new Uint8Array(words.length);
  if (exponent === 0) return keys;
  if (word === 8) {
    for (let i = 0; i < keys.length; i++) {
      keys[i] = Math.min(255, Math.max(0, Number((words[i] >> 52n) & 0x7ffn) - 896));
    }
  } else {
    const mask = 2 ** exponent - 1;
    for (let i = 0; i < keys.length; i++) keys[i] = (words[i] >>> mantissa) & mask;
  }
  return keys;
}

/** Moves `words` in place. `zs` holds the groups end to end, and `next[key]` is where a group's unused part starts. */
export function applySteps(words, keys, zs, next, shift, type) {
  (type.word === 8 ? applyWide : applyNarrow)(words, keys, zs, next, shift, type);
}

// JavaScript's bit operators work modulo 2^32, and the store into `words` drops what lies above the word.
function applyNarrow(words, keys, zs, next, shift, { word, exponent }) {
  const top = 1 << (8 * word - 1);
  const flip = exponent === 0 ? 0 : (top - (1 << shift)) | 0;
  const order = (x) => (x & top ? x ^ flip : x);
  for (let i = 0; i < words.length; i++) {
    const z = zs[next[keys[i]]++];
    const step = (z >>> 1) ^ -(z & 1);
    words[i] = order((order(words[i] | 0) + (step << shift)) | 0);
  }
}

function applyWide(words, keys, zs, next, shift, { exponent }) {
  const top = 1n << 63n;
  const places = BigInt(shift);
  const flip = exponent === 0 ? 0n : top - (1n << places);
  const order = (x) => (x & top ? x ^ flip : x);
  for (let i = 0; i < words.length; i++) {
    const z = zs[next[keys[i]]++];
    const step = (z >> 1n) ^ -(z & 1n);
    words[i] = order(order(words[i]) + (step << places));
  }
}
