#!/usr/bin/env node
import { parseArgs } from "node:util";
import { open } from "./index.js";

const USAGE = "usage: cli.js FILE [NAME] [--base PATH]";
const WRITE_BYTES = 2 ** 26; // One write to a file cannot take 2 GiB.

function main() {
  const { values, positionals } = parseArgs({
    options: { base: { type: "string", multiple: true }, help: { type: "boolean", short: "h" } },
    allowPositionals: true,
  });
  if (values.help) return console.log(USAGE);
  if (positionals.length < 1 || positionals.length > 2) throw new Error(USAGE);

  const [file, name] = positionals;
  const checkpoint = open(file, { base: values.base });
  try {
    if (name === undefined) checkpoint.tensors.forEach(printTensor);
    else writeBytes(checkpoint.tensor(name).read());
  } finally {
    checkpoint.close();
  }
}

function printTensor({ name, dtype, shape }) {
  // A name may be empty or hold any character, so quote those that would not survive as a column.
  const label = /^[^\p{C}"]+$/u.test(name) ? name : JSON.stringify(name);
  console.log(`${label}\t${dtype}\t[${shape}]`);
}

function writeBytes(bytes) {
  for (let at = 0; at < bytes.length; at += WRITE_BYTES) process.stdout.write(bytes.subarray(at, at + WRITE_BYTES));
}

function fail(error) {
  console.error(`error: ${error.message.replace(/\s+/g, " ")}`);
  process.exitCode = 1;
}

// A pipe that closes early, as with `| head`, is no failure.
process.stdout.on("error", (error) => error.code === "EPIPE" || fail(error));
try {
  main();
} catch (error) {
  fail(error);
}
