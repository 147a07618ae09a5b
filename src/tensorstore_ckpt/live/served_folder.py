"""A Hugging Face model's folder that follows a publisher, for a server that reloads from a disk.

The weights are one file, replaced in one step, so no server can read parts of two versions. The folder itself is
never swapped, since a container may have mounted it.
"""

from __future__ import annotations

import os
import subprocess

from ..errors import UnsupportedError, UsageError
from ..foreign.model_files import FILES_KEY, pack_files, read_model_files
from ..foreign.weights_names import pick_weights
from ..format.checksums import digest
from ..format.temporary_names import intended_name
from ..operations.convert import convert
from ..reading.checkpoint import Checkpoint, opened
from ..state.live import LiveSource, describe_tensor
from ..storage import addresses
from .mirror import Mirror

# In the metadata of the weights' file: the version, its time, and the names of the files that came with it.
_VERSION, _TIME, _FILES = (f"tensorstore_ckpt.published_{word}" for word in ("version", "time", "files"))
_STAGING, _COMMAND_DONE = ".tsckpt-follow", ".tsckpt-exec"


def _is_leftover(name: str) -> bool:
    return (intended_name(name) or name).startswith(_STAGING) or intended_name(name).endswith("model.safetensors")


class ServedFolder:
    def __init__(self, source: str, folder: str) -> None:
        self.folder = addresses.resolve(folder)
        self._store = addresses.store_for(self.folder)
        if self._store.is_remote or os.path.isfile(self.folder):
            raise UnsupportedError(f"{folder!r} is no folder on a disk. Name the one that the server loads from.")
        self._mirror = Mirror(source, "numpy")
        # The version in the folder, and whether its config has been found to fit the tensors.
        self.version: int | None = None
        self._checked = self._is_behind = False
        self._published_files: set[str] = set()
        if (weights := self._weights()) is not None:
            with opened(weights) as written:
                number, time, files = (str(written.metadata().get(key, "")) for key in (_VERSION, _TIME, _FILES))
                if not number.isdecimal():
                    raise UsageError(f"{weights!r} was not written by `follow`, and would be lost. Name a new folder.")
                self._mirror.start_from(int(number), time, written)
                self._published_files = set(files.split())
            self.version = self._mirror.version
        for name in filter(_is_leftover, self._store.names(self.folder)):
            self._store.discard(os.path.join(self.folder, name))

    def _weights(self) -> str | None:
        name = pick_weights(self.folder, [name for name in self._store.names(self.folder) if name[0] != "."])
        return name and os.path.join(self.folder, name)

    def update(self, timeout: float | None) -> int | None:
        """As `Follower.update`. After an error the folder has its old version, and the next call tries again."""
        mirror, before = self._mirror, self._mirror.tensors
        self._is_behind |= mirror.update(0 if self._is_behind else timeout) is not None
        if not self._is_behind:
            return None
        self._checked &= mirror.tensors is before
        own, weights, published = read_model_files(self.folder), self._weights(), mirror.model_files
        names = set(published) or self._published_files
        files = {name: data for name, data in own.items() if name not in self._published_files - names} | published
        metadata = {"format": "pt", _VERSION: str(mirror.version), _TIME: str(mirror.published_at)}
        metadata[_FILES] = " ".join(sorted(names))
        # safetensors has no ties, so each name gets its own copy.
        untied = {name: describe_tensor(tensor)._replace(identity=None) for name, tensor in mirror.tensors.items()}
        state = Checkpoint(LiveSource(untied), "numpy")
        if self._checked and weights is not None and files == own:
            convert(state, weights, metadata=metadata)
        else:
            self._write_all(state, metadata, files, own)
        self.version, self._checked, self._is_behind, self._published_files = mirror.version, True, False, names
        return self.version

    def run(self, command: str) -> int:
        """Returns its exit status. Once it has succeeded for these weights, no process runs it again."""
        note, weights = os.path.join(self.folder, _COMMAND_DONE), self._weights()
        state = digest(repr((command, weights and self._store.version(weights))).encode())  # It may hold a token.
        if self._store.version(note) and self._store.read(note) == state:
            return 0
        variables = {"TSCKPT_VERSION": str(self.version), "TSCKPT_FOLDER": os.path.abspath(self.folder)}
        if not (status := subprocess.run(command, shell=True, env=os.environ | variables).returncode):
            self._store.put(note, state)
        return status

    def _write_all(
        self, state: Checkpoint, metadata: dict[str, str], files: dict[str, bytes], own: dict[str, bytes]
    ) -> None:
        """`convert` refuses weights that would not load with the config. The weights move in last."""
        staging = os.path.join(self.folder, _STAGING)
        try:
            convert(state, staging, format="safetensors", metadata=metadata | {FILES_KEY: pack_files(files)})
            unchanged = {name for name in own if own[name] == files.get(name)}
            written = {name for name in self._store.walk(staging) if not name.endswith("/")}
            weights = {name for name in written if name.endswith(".safetensors")}
            # The weights tell the folder's version, so nothing would mend a file that a power cut left behind them.
            self._move_in(staging, written - unchanged - weights, withdrawn=own.keys() - files.keys())
            self._move_in(staging, weights, withdrawn=set())
        finally:
            self._store.discard(staging)

    def _move_in(self, staging: str, names: set[str], withdrawn: set[str]) -> None:
        """Durably. The `withdrawn` files were published, and no longer are."""
        for name in withdrawn:
            self._store.delete(os.path.join(self.folder, name))
        for name in sorted(names):
            self._store.make_folders(os.path.dirname(os.path.join(self.folder, name)))
            self._store.rename(os.path.join(staging, name), os.path.join(self.folder, name))
        for folder in sorted({os.path.dirname(os.path.join(self.folder, name)) for name in names | withdrawn}):
            self._store.flush_folder(folder)
