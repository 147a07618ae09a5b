"""The metadata of a Zarr hierarchy, as plain JSON. zarr-python cannot list a group if it lacks one member's type."""

from __future__ import annotations

import json
import os
import zipfile
from collections import defaultdict
from typing import Any

NODE_NAMES = ("zarr.json", ".zarray", ".zgroup")
_CONSOLIDATED = ".zmetadata"


class ZarrDocuments:
    """Of a folder or a ZIP archive on a disk. A node is named by its path, and the root by ""."""

    def __init__(self, path: str) -> None:
        self._folder = path if os.path.isdir(path) else None
        self._archived: dict[tuple[str, str], bytes] = {}
        self._archived_members: dict[str, set[str]] = defaultdict(set)
        if self._folder is None:
            with zipfile.ZipFile(path) as archive:
                for entry in archive.namelist():
                    node, _, file_name = entry.rpartition("/")
                    if file_name in (*NODE_NAMES, _CONSOLIDATED):
                        self._archived[node, file_name] = archive.read(entry)
                    if node and file_name in NODE_NAMES:
                        parent, _, key = node.rpartition("/")
                        self._archived_members[parent].add(key)

    def _text(self, node: str, file_name: str) -> bytes | None:
        if self._folder is None:
            return self._archived.get((node, file_name))
        try:
            with open(os.path.join(self._folder, node, file_name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def document(self, node: str) -> tuple[int, dict[str, Any]]:
        """The version of Zarr that a node is in, and its metadata, with a `node_type` in either version."""
        texts = ((file_name, self._text(node, file_name)) for file_name in NODE_NAMES)
        file_name, text = next((file_name, text) for file_name, text in texts if text is not None)
        if file_name == "zarr.json":
            return 3, dict(json.loads(text))
        return 2, dict(json.loads(text), node_type="array" if file_name == ".zarray" else "group")

    def members(self, group: str) -> list[str]:
        if self._folder is None:
            return sorted(self._archived_members[group])
        folder = os.path.join(self._folder, group)
        keys = sorted(os.listdir(folder))
        return [key for key in keys if any(os.path.isfile(os.path.join(folder, key, name)) for name in NODE_NAMES)]

    def consolidated(self, group: str, document: dict[str, Any]) -> set[str]:
        """The members that a group had when its metadata was consolidated."""
        if text := self._text(group, _CONSOLIDATED):
            return {key.partition("/")[0] for key in json.loads(text)["metadata"] if "/" in key}
        return {key.partition("/")[0] for key in (document.get("consolidated_metadata") or {}).get("metadata", ())}
