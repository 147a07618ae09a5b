export { open } from "./lib/checkpoint.js";
export { CheckpointError } from "./lib/errors.js";
export { Tagged } from "./lib/tree.js";
