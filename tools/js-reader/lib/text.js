// Strings that may hold lone surrogates (the `$str` node of section 3).
import { isUtf8 } from "node:buffer";
import { check } from "./errors.js";

export function decodeBase64(text) {
  check(typeof text === "string", "base64 is not a string");
  const bytes = Buffer.from(text, "base64");
  // Node skips what it cannot decode, so only a round trip shows bad input.
  check(bytes.toString("base64") === text, "base64 is malformed");
  return bytes;
}

/** UTF-8, with each lone surrogate encoded as if it were a character. */
export function encodeText(text) {
  const encodeSurrogate = (unit) => Buffer.of(0xed, 0x80 | ((unit >> 6) & 0x3f), 0x80 | (unit & 0x3f));
  const parts = text.split(/(\p{Surrogate})/u);
  return Buffer.concat(parts.map((part, i) => (i % 2 ? encodeSurrogate(part.charCodeAt(0)) : Buffer.from(part))));
}

export function decodeText(bytes) {
  const parts = bytes.toString("latin1").split(/(\xed[\xa0-\xbf][\x80-\xbf])/);
  const decoded = parts.map((text, i) => {
    const part = Buffer.from(text, "latin1");
    if (i % 2) return String.fromCharCode(0xd000 | ((part[1] & 0x3f) << 6) | (part[2] & 0x3f));
    check(isUtf8(part), "a $str node is not UTF-8");
    return part.toString();
  });
  return decoded.join("");
}

/** The bytes of a name in a column. Names compare by these, since JavaScript joins adjacent surrogates. */
export function nameBytes(node) {
  return typeof node === "string" ? encodeText(node) : decodeBase64(node?.$str);
}
