import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { cases, specFile } from "./support.js";

const CLI = fileURLToPath(new URL("../cli.js", import.meta.url));
const run = (...args) => spawnSync(process.execPath, [CLI, ...args]);

function assertFails({ status, stdout, stderr }, reason) {
  assert.equal(status, 1);
  assert.equal(stdout.length, 0);
  assert.match(stderr.toString(), /^error: [^\n]+\n$/);
  assert.match(stderr.toString(), reason);
}

test("lists tensors", () => {
  assert.equal(run(specFile("valid/tiny.tsckpt")).stdout.toString(), "w\tfloat16\t[3]\n");
});

test("writes a tensor's bytes", () => {
  assert.equal(run(specFile("valid/tiny.tsckpt"), "w").stdout.toString("hex"), "003c00400042");
});

test("fails in one line", () => {
  assertFails(run(), /usage/);
  assertFails(run(specFile("valid/tiny.tsckpt"), "v"), /no tensor is named "v"/);
  assertFails(run(specFile("invalid/cut.tsckpt")), /lost its end/);
});

test("takes a base in place of the hint", (t) => {
  const folder = fs.mkdtempSync(join(tmpdir(), "js-reader-"));
  t.after(() => fs.rmSync(folder, { recursive: true }));
  const moved = join(folder, "delta.tsckpt");
  fs.copyFileSync(specFile("valid/delta.tsckpt"), moved);
  const expected = cases.valid.find(({ file }) => file === "valid/delta.tsckpt").tensors[1];
  const name = Buffer.from(expected.name_hex, "hex").toString();

  assertFails(run(moved, name), /not found/);
  assertFails(run(moved, name, "--base", specFile("valid/tiny.tsckpt")), /base mismatch/);
  const { stdout } = run(moved, name, "--base", specFile("valid/base.tsckpt"));
  assert.equal(createHash("sha256").update(stdout).digest("hex"), expected.sha256);
});
