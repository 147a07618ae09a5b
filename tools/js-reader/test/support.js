import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { CheckpointError } from "../index.js";

export const specFile = (file, folder = "v1") =>
  fileURLToPath(new URL(`../../../spec/${folder}/${file}`, import.meta.url));
export const casesText = (folder) => readFileSync(specFile("cases.json", folder), "utf8");
export const cases = JSON.parse(casesText("v1"));

/** For assert.throws: the reader's own error, of this kind and for this reason. */
export const refusal = (kind, reason) => (error) =>
  error instanceof CheckpointError && error.kind === kind && reason.test(error.message);
