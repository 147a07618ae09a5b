/** A refusal. `kind` is "corrupt", "unsupported", "not found" or "base mismatch". */
export class CheckpointError extends Error {
  constructor(kind, message) {
    super(`${kind}: ${message}`);
    this.name = "CheckpointError";
    this.kind = kind;
  }
}

export function refuse(message, kind = "corrupt") {
  throw new CheckpointError(kind, message);
}

export function check(condition, message, kind = "corrupt") {
  if (!condition) refuse(message, kind);
}
