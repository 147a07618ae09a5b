import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { CheckpointError } from "../index.js";

export const specFile = (file) => fileURLToPath(new URL(`../../../spec/v1/${file}`, import.meta.url));
export const casesText = readFileSync(specFile("cases.json"), "utf8");
export const cases = JSON.parse(casesText);

/** For assert.throws: the reader's own error, of this kind and for this reason. */
export const refusal = (kind, reason) => (error) =>
  error instanceof CheckpointError && error.kind === kind && reason.test(error.message);
