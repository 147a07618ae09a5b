// Addition in a tensor's own type, for sparse entries with equal coordinates (section 2.2).
import { refuse } from "./errors.js";
import { TYPES } from "./types.js";

/** Adds the elements of the Buffer `source` to those of `target`. Integers wrap, and floats round to nearest even. */
export function addElements(target, source, dtype) {
  const type = TYPES.get(dtype);
  const add = wordAdder(dtype, type);
  for (let at = 0; at < source.length; at += type.word) add(target.subarray(at), source.subarray(at));
}

function wordAdder(dtype, type) {
  if (dtype === "bool") return (a, b) => (a[0] |= b[0]);
  if (dtype.includes("int")) return (a, b) => addInteger(a, b, type.word);
  if (type.word === 8) return (a, b) => a.writeDoubleLE(a.readDoubleLE() + b.readDoubleLE());
  if (type.word === 4) return (a, b) => a.writeFloatLE(a.readFloatLE() + b.readFloatLE());
  if (type.word === 1) refuse(`repeated coordinates of ${dtype} cannot be added`, "unsupported");
  return (a, b) => a.writeUInt16LE(toHalf(fromHalf(a.readUInt16LE(), type) + fromHalf(b.readUInt16LE(), type), type));
}

function addInteger(a, b, size) {
  for (let i = 0, carry = 0; i < size; i++) {
    const sum = a[i] + b[i] + carry;
    a[i] = sum;
    carry = sum >> 8;
  }
}

/** The value of a float16 or bfloat16. */
function fromHalf(bits, { mantissa, exponent }) {
  const bias = 2 ** (exponent - 1) - 1;
  const sign = bits & 0x8000 ? -1 : 1;
  const field = (bits & 0x7fff) >> mantissa;
  const fraction = (bits % 2 ** mantissa) / 2 ** mantissa;
  if (field === 2 ** exponent - 1) return fraction === 0 ? sign * Infinity : NaN;
  return sign * (field === 0 ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (field - bias));
}

function toHalf(value, { mantissa, exponent }) {
  const bias = 2 ** (exponent - 1) - 1;
  const infinity = (2 ** exponent - 1) << mantissa;
  if (Number.isNaN(value)) return infinity | (1 << (mantissa - 1));
  const sign = value < 0 || Object.is(value, -0) ? 0x8000 : 0;
  const power = Math.min(Math.max(Math.floor(Math.log2(Math.abs(value))), 1 - bias), bias);
  const units = Math.abs(value) / 2 ** (power - mantissa);
  const rounded = units % 1 === 0.5 ? 2 * Math.round(units / 2) : Math.round(units);
  // The leading 1 in `rounded`, and any carry, add to the exponent field.
  return sign | Math.min(((power + bias - 1) << mantissa) + rounded, infinity);
}
