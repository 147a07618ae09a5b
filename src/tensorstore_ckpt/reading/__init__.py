"""The reading pipeline: container, manifest, chunk rows, byte ranges, check, codec, array, tree."""
