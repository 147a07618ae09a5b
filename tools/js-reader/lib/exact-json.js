// JSON.parse cannot tell 1 from 1.0, rounds integers and reorders keys. Trees need all three kept (section 3).
import { check } from "./errors.js";

// A level of a tree takes at most four of JSON, in `$ordered`, and a tree has at most 64.
const MAX_DEPTH = 4 * 64 + 8;

/** Parses text that JSON.parse has accepted. Objects become Maps, integers BigInts, and floats numbers. */
export function parseExact(text) {
  const token = /[\s,:]*("[^"\\]*(?:\\.[^"\\]*)*"|[[\]{}]|[^\s,\]}]+)/y;
  const next = () => token.exec(text)[1];

  function parse(first, depth) {
    check(depth <= MAX_DEPTH, "the manifest nests too deeply");
    if (first === "[") {
      const list = [];
      for (let item = next(); item !== "]"; item = next()) list.push(parse(item, depth + 1));
      return list;
    }
    if (first === "{") {
      const object = new Map();
      for (let key = next(); key !== "}"; key = next()) object.set(JSON.parse(key), parse(next(), depth + 1));
      return object;
    }
    return /^-?\d+$/.test(first) ? BigInt(first) : JSON.parse(first);
  }
  return parse(next(), 0);
}
