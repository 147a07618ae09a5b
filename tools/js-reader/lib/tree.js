// Decodes a tree (section 3) from the output of parseExact.
import { check, refuse } from "./errors.js";
import { decodeBase64, decodeText } from "./text.js";
import { VALUE_FORMS } from "./typed-values.js";
import { PACKED_BITS, TYPES } from "./types.js";

const COMPOSITE_KINDS = /^(sparse_[cb]s[rc]|quantized_(per_tensor|per_channel|cell)|subclass)$/;

/** A node that JavaScript has no type for. `tag` is its name without the `$`. */
export class Tagged {
  constructor(tag, value) {
    this.tag = tag;
    this.value = value;
  }
}

/** Decodes `root`, in which each of `tensors` must occur exactly once. */
export function decodeTree(root, tensors) {
  const unused = new Set(tensors.keys());
  const tree = decode(root, (index) => {
    check(typeof index === "bigint" && unused.delete(Number(index)), "a $tensor is out of range or repeated");
    return tensors[index];
  });
  check(unused.size === 0, "the tree leaves out a tensor");
  return tree;
}

function decode(node, takeTensor) {
  if (Array.isArray(node)) return node.map((item) => decode(item, takeTensor));
  if (typeof node === "bigint") check(-(2n ** 53n) <= node && node <= 2n ** 53n, "a bare integer exceeds 2^53");
  if (!(node instanceof Map)) return node;
  const entries = [...node];
  if (entries.length === 1 && entries[0][0].startsWith("$")) return decodeTagged(...entries[0], takeTensor);
  return new Map(entries.map(([key, value]) => [key, decode(value, takeTensor)]));
}

function decodeTagged(tag, body, takeTensor) {
  const expect = (condition) => check(condition, `a ${tag} node is malformed`);
  const tagged = (value) => new Tagged(tag.slice(1), value);
  const matches = (text, pattern) => typeof text === "string" && pattern.test(text);
  const isPair = (value) => Array.isArray(value) && value.length === 2;
  const decodeKey = (key) => decode(key, () => refuse("a key holds a tensor"));
  const decodePlain = (node) => decode(node, () => expect(false));
  const mapping = (pairs) => {
    expect(Array.isArray(pairs) && pairs.every(isPair));
    return new Map(pairs.map(([key, value]) => [decodeKey(key), decode(value, takeTensor)]));
  };
  const hasOnly = (...fields) => body instanceof Map && [...body.keys()].every((key) => fields.includes(key));

  if (VALUE_FORMS.has(tag)) {
    const value = decodePlain(body);
    expect(VALUE_FORMS.get(tag)(value));
    return tagged(value);
  }
  switch (tag) {
    case "$tensor":
      return takeTensor(body);
    case "$dict":
      return mapping(body);
    case "$counter":
    case "$namespace":
      return tagged(mapping(body));
    case "$ordered":
      expect(hasOnly("items", "metadata"));
      return tagged({ items: mapping(body.get("items")), metadata: decode(body.get("metadata") ?? null, takeTensor) });
    case "$namedtuple":
      expect(hasOnly("name", "items") && typeof body.get("name") === "string");
      return tagged({ name: body.get("name"), items: mapping(body.get("items")) });
    case "$tuple":
    case "$set":
    case "$frozenset":
      expect(Array.isArray(body));
      return tagged(decode(body, takeTensor));
    case "$int":
      expect(matches(body, /^-?[0-9a-f]+$/));
      return body.startsWith("-") ? -BigInt(`0x${body.slice(1)}`) : BigInt(`0x${body}`);
    case "$float":
      expect(matches(body, /^[0-9a-f]{16}$/));
      return Buffer.from(body, "hex").readDoubleBE();
    case "$complex": {
      const parts = decode(body, takeTensor);
      expect(isPair(parts) && parts.every((part) => typeof part === "number"));
      return tagged(parts);
    }
    case "$scalar": {
      expect(isPair(body) && matches(body[1], /^[0-9a-f]+$/));
      const [dtype, hex] = body;
      expect(hex.length / 2 === (PACKED_BITS.has(dtype) ? 1 : TYPES.get(dtype)?.size));
      return tagged({ dtype, bytes: Buffer.from(hex, "hex") });
    }
    case "$bytes":
      return decodeBase64(body);
    case "$str":
      return decodeText(decodeBase64(body));
    case "$path": {
      const path = decode(body, takeTensor);
      expect(typeof path === "string");
      return tagged(path);
    }
    case "$deque": {
      expect(isPair(body) && Array.isArray(body[0]));
      const most = decodePlain(body[1]);
      expect(most === null || (typeof most === "bigint" && most >= body[0].length));
      return tagged([decode(body[0], takeTensor), most]);
    }
    case "$composite": {
      expect(body instanceof Map && matches(body.get("kind"), COMPOSITE_KINDS));
      const [shape, context] = ["shape", "context"].map((field) => decodePlain(body.get(field)));
      expect(Array.isArray(shape) && shape.every((length) => typeof length === "bigint" && length >= 0n));
      const parts = mapping(body.get("parts"));
      expect(context instanceof Map && [...parts.keys()].every((name) => typeof name === "string"));
      return tagged({ kind: body.get("kind"), shape, context, parts });
    }
    default:
      return refuse(`the tree has the unknown tag ${JSON.stringify(tag)}`);
  }
}
