"""The features that the tags of a tree need."""

from __future__ import annotations

import re

import msgspec

VALUES_FEATURE = "typed_values"
COMPOSITE_FEATURE = "composite_tensors"
TREE_FEATURES = frozenset({VALUES_FEATURE, COMPOSITE_FEATURE})

VALUE_TAGS = frozenset(
    {"$dtype", "$device", "$enum", "$range", "$bytesio", "$timedelta", "$date", "$datetime", "$time"}
)
_FEATURES = dict.fromkeys((*VALUE_TAGS, "$deque"), VALUES_FEATURE) | {"$composite": COMPOSITE_FEATURE}
# It cannot match within a string, where a quotation mark is escaped.
_TAG = re.compile(rb'\{"\$(%b)":' % "|".join(tag[1:] for tag in _FEATURES).encode())


def tree_features(*trees: msgspec.Raw | bytes) -> list[str]:
    """Of trees as this library writes them, with no spaces."""
    tags = {tag for tree in trees for tag in _TAG.findall(memoryview(tree))}
    return sorted({_FEATURES[f"${tag.decode()}"] for tag in tags})
