"""The manifest's JSON Schema, from the types that parse it."""

from __future__ import annotations

import json

import msgspec

from tensorstore_ckpt.format.manifest import FORMAT_VERSION, Manifest


def schema_text() -> str:
    generated = msgspec.json.schema(Manifest)
    manifest = generated["$defs"]["Manifest"]
    # The checksum is checked and cut off before the types see the text.
    manifest["properties"] = {"crc32c": {"type": "string", "pattern": "^[0-9a-f]{8}$"}} | manifest["properties"]
    manifest["required"].insert(0, "crc32c")
    heading = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"The manifest of tensorstore_ckpt, format version {FORMAT_VERSION}",
        "description": "FORMAT.md has the rules that a schema cannot state, and the form of `tree` and `metadata`.",
    }
    return json.dumps(heading | generated, indent=1) + "\n"
