// The forms of the leaves of the feature typed_values (section 3.1). Each body is decoded already.
import { decodeBase64 } from "./text.js";
import { PACKED_BITS, TYPES } from "./types.js";

const isString = (value) => typeof value === "string";
const isInteger = (value) => typeof value === "bigint";
const within = (least, below) => (value) => isInteger(value) && least <= value && value < below;
const matching = (pattern) => (value) => isString(value) && pattern.test(value);
const orNull = (test) => (value) => value === null || test(value);
const exactly = (expected) => (value) => value === expected;

function listOf(...tests) {
  return (body) => Array.isArray(body) && body.length === tests.length && tests.every((test, i) => test(body[i]));
}

function isDay(text) {
  if (!matching(/^(?!0000)\d{4}-\d\d-\d\d$/)(text)) return false;
  // Date takes the 30th of February for a day in March.
  return new Date(text).toJSON()?.startsWith(text) === true;
}

const MINUTES = "([01]\\d|2[0-3]):[0-5]\\d";
const SECONDS = ":[0-5]\\d(\\.\\d{6})?";
const isClock = matching(new RegExp(`^${MINUTES}${SECONDS}([+-]${MINUTES}(${SECONDS})?)?$`));
const isMoment = (text) => isString(text) && text[10] === "T" && isDay(text.slice(0, 10)) && isClock(text.slice(11));
const isTorchType = listOf(exactly("torch"), matching(/^[a-z0-9_]+$/));
const isNumpyType = listOf(exactly("numpy"), (name) => TYPES.has(name) || PACKED_BITS.has(name));

/** For each tag, whether a body has its form. */
export const VALUE_FORMS = new Map([
  ["$dtype", (body) => isTorchType(body) || isNumpyType(body)],
  ["$device", listOf(exactly("torch"), matching(/^[A-Za-z_]+(:\d+)?$/))],
  ["$enum", listOf(isString, orNull(isString), () => true)],
  ["$range", listOf(isInteger, isInteger, (step) => isInteger(step) && step !== 0n)],
  ["$bytesio", listOf(decodeBase64, within(0n, 2n ** 63n))],
  ["$timedelta", listOf(within(-999999999n, 10n ** 9n), within(0n, 86400n), within(0n, 10n ** 6n))],
  ["$date", isDay],
  ["$datetime", listOf(isMoment, within(0n, 2n), orNull(isString))],
  ["$time", listOf(isClock, within(0n, 2n), orNull(isString))],
]);
